"""What a pass is given beside the body: the kernel's configuration, its threads, and the results of earlier passes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from pytile import ir
from pytile.core.dtypes import DType
from pytile.core.layout import Layout, Panels, Swizzle
from pytile.core.options import Options
from pytile.errors import InternalError, Loc
from pytile.ir import Body, Buffer, Expr, Remark, Var
from pytile.irtools import visit
from pytile.irtools.arith import Facts
from pytile.target import Target

R = TypeVar("R")


@dataclass(frozen=True)
class KernelConfig:
    """The setting of one `T.Kernel`. The last four are records that only grow, as passes make names and choices."""

    kernel: ir.Kernel  # as the front end made it
    target: Target
    options: Options
    unaligned: frozenset[Buffer]
    odd_rows: frozenset[Buffer]  # those of them whose first element is aligned
    aliased: bool
    emulated: bool
    index_dtype: DType  # of offsets into global tensors
    stage_limit: int
    staging_limit: int  # in bytes, for a tile through which a fragment can pass piece by piece; 0 for none
    outer: frozenset[Var]  # the host's variables, and the block's indices
    facts: Facts
    remarks: list[Remark] = field(default_factory=list)
    flats: dict[Buffer, Buffer] = field(default_factory=dict)
    origins: dict[Buffer, Buffer] = field(default_factory=dict)  # the inverse of `flats`

    def remark(self, id: str, loc: Loc | None, text: str, fallback: bool = False) -> None:
        self.remarks.append(Remark(id, loc, text, fallback))

    def may_alias(self, a: Buffer, b: Buffer) -> bool:
        """Whether the program's own meaning lets two buffers share memory."""
        are_unknown = self.aliased or a.may_be_anywhere or b.may_be_anywhere
        return a.storage is b.storage or (are_unknown and a.scope == b.scope == "global")

    def may_change(self, buffer: Buffer, written: set[Buffer]) -> bool:
        """Whether a buffer may alias any of the storage that `visit.written` gave."""
        is_tensor = buffer.scope == "global"
        return buffer.storage in written or (is_tensor and any(self.may_alias(buffer, other) for other in written))


@dataclass(frozen=True)
class ThreadGroup:
    """The threads that a pass works for: the block's, or those of one warp `role`."""

    thread: Var  # numbers them from 0
    threads: int  # as launched: whole warps, if any statement is block-wide
    user_threads: int
    role: ir.WarpRole | None = None

    @property
    def is_user_thread(self) -> Expr:
        """False on the spare lanes that fill the last warp."""
        return ir.TRUE if self.threads == self.user_threads else ir.less(self.thread, self.user_threads)


class Placement(NamedTuple):
    """A fragment with its layout and its role's first thread, or a shared tile with its swizzle and its first byte."""

    buffer: Buffer
    loc: Loc | None
    layout: Layout | Swizzle | Panels | None
    start: int


@dataclass(frozen=True)
class Results:
    """What passes decide beside the IR. Each field has one owner, which names it in `provides`."""

    pitches: dict[Expr, Expr] = field(default_factory=dict)  # run-time strides, written to show what divides them
    barrier_ids: int = field(default_factory=int)  # the program's named barriers are numbered from 1 to this
    accumulators: dict[Buffer, ir.GemmPlan] = field(default_factory=dict)
    pinned_layouts: dict[Buffer, Layout] = field(default_factory=dict)  # of the fragments that tensor cores use
    common_tensors: set[Buffer] = field(default_factory=set)  # which many blocks read, so no hint may evict them
    persistent: ir.Kernel | None = field(default_factory=type(None))  # with its new grid; later passes' `kernel`
    host_values: list[ir.Let] = field(default_factory=list)  # from which that grid follows
    tile_number: Var | None = field(default_factory=type(None))  # its binding begins the work of what was a block
    paired: Var | None = field(default_factory=type(None))  # the tile index in which a cluster's two blocks differ
    output_tiles: set[Buffer] = field(default_factory=set)  # which the compiler has added, on the way to tensors
    block: ThreadGroup | None = field(default_factory=type(None))  # if it has grown by a producer
    stage_buffers: set[Buffer] = field(default_factory=set)  # the multi-stage tiles which that producer fills
    prefetches: set[Buffer] = field(default_factory=set)  # fragments that hold the tiles of a loop's next trip
    paced_tiles: set[Buffer] = field(default_factory=set)  # which TMA stores a box at a time
    async_tiles: dict[Buffer, tuple[Panels, ...]] = field(default_factory=dict)  # of TMA and wgmma; best layout first
    inferred_layouts: dict[Buffer, Layout] = field(default_factory=dict)
    layouts: dict[Buffer, Layout] = field(default_factory=dict)  # with those of the fragments that shuffles fill
    staging_tiles: set[Buffer] = field(default_factory=set)  # through which fragments pass between threads
    offsets: dict[Buffer, int] = field(default_factory=dict)  # of shared buffers, in bytes
    shared_bytes: int = field(default_factory=int)
    rendezvous: dict[ir.Stmt, ir.Stmt] = field(default_factory=dict)  # waits that are barriers, and their arrivals
    swizzles: dict[Buffer, Swizzle | Panels] = field(default_factory=dict)
    placements: list[Placement] = field(default_factory=list)
    min_blocks_per_sm: int = field(default_factory=int)  # the occupancy that ptxas must allow; 0 leaves it free
    grid: list[Expr] = field(default_factory=list)  # as launched
    block_ids: list[Var] = field(default_factory=list)  # blockIdx
    scalars: dict[Expr, Var] = field(default_factory=dict)  # the parameter for each value that the host computes
    inverses: dict[Expr, Var] = field(default_factory=dict)  # likewise, for the words of its divisors' inverses


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Context(Results, ThreadGroup, KernelConfig):  # type: ignore[misc]
    """One run of a pass, for one group of threads. `whole` is the kernel's body as the run begins, with all its roles.

    Results that the pass does not require are absent, and those that it does not own are read-only.
    """

    whole: Body = ()

    def __init__(self, config: KernelConfig, group: ThreadGroup, whole: Body, results: dict[str, Any], analyses: str):
        own = {"whole": whole, "_made_from": (config, results, analyses), "_analyses": dict.fromkeys(analyses.split())}
        object.__setattr__(self, "__dict__", {**vars(config), **vars(group), **results, **own})

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> None:
            raise InternalError(f"a pass reads `{name}`, which it does not require")

    def in_role(self, role: ir.WarpRole) -> Context:
        config, results, analyses = vars(self)["_made_from"]
        assert role.thread
        asked = math.prod(self.kernel.threads) - role.first  # the block's last warp may have spare lanes
        group = ThreadGroup(role.thread, role.count, asked if 0 < asked < role.count else role.count, role)
        return Context(config, group, self.whole, results, analyses)

    def provide(self, **values: object) -> None:
        """Give the results that are no tables. The driver takes only those that the pass owns."""
        vars(self).update(values)

    def analysis(self, compute: Callable[[Context], R]) -> R:
        """What `compute` finds in `whole`. It is computed once for each run of a pass, when first asked for."""
        known = vars(self)["_analyses"]
        if compute.__name__ not in known:
            raise InternalError(f"a pass asks for the analysis `{compute.__name__}`, which it does not declare")
        known[compute.__name__] = found = known[compute.__name__] or compute(self)
        return found

    @property
    def roles(self) -> list[ir.WarpRole]:
        return [stmt for stmt in self.whole if type(stmt) is ir.WarpRole]

    @property
    def foreign(self) -> frozenset[Buffer]:
        """What threads outside the group access too."""
        return self.role.foreign if self.role else frozenset(access.buffer for access in visit.accesses(self.roles))

    def flat(self, buffer: Buffer) -> Buffer:
        """A buffer as thread IR sees it: one axis, or none for a scalar. For a fragment, a thread's registers."""
        if buffer in self.origins:
            return buffer
        if (flat := self.flats.get(buffer)) is None:
            if buffer.scope == "fragment":
                flat = ir.on_chip(buffer.name, buffer.dtype, [self.layouts[buffer].slot_count], "local")
            elif buffer.is_indirect:  # an address, and an offset from it
                flat = replace(buffer, shape=(ir.ZERO, ir.ZERO), strides=(ir.ZERO, ir.ONE), base=None)
            elif buffer.scope == "global":
                flat = Buffer(buffer.name, buffer.dtype, (ir.ZERO,), "global", (ir.ONE,))
            else:
                swizzle = self.swizzles.get(buffer) if buffer.scope == "shared" else None
                size = buffer.size + -buffer.size % (swizzle.line if swizzle else 1)
                is_scalar = buffer.scope == "local" and not buffer.shape
                flat = ir.on_chip(buffer.name, buffer.dtype, [] if is_scalar else [size], buffer.scope)
            self.flats[buffer], self.origins[flat] = flat, buffer
        return flat
