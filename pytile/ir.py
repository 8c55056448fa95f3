"""The IR: frozen statements for both levels, and what each reads and writes.

Tile IR is what the front end makes and the interpreter runs. Lowering replaces its block-wide
statements by thread IR, in which every buffer is flat and every access is in bounds. The two
levels share control flow, and the expressions of `expr`. Statements compare by identity.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytile.core.dtypes import DType
from pytile.core.expr import (  # noqa: F401 (the whole IR is reached through this module)
    FALSE,
    ONE,
    TRUE,
    UNBOUNDED,
    ZERO,
    Address,
    Buffer,
    Combiner,
    Const,
    Expr,
    Load,
    Op,
    Region,
    Scope,
    Span,
    TensorMap,
    Var,
    all_of,
    as_index,
    cast,
    const,
    dense_strides,
    equal,
    index_op,
    less,
    on_chip,
    op,
    product,
    static,
)
from pytile.core.hints import Hints
from pytile.core.layout import Layout, Panels, Sweep
from pytile.core.options import Options
from pytile.core.primitives import PRIMITIVES, Trait
from pytile.core.thread_map import ThreadMap
from pytile.errors import Loc


class Access(NamedTuple):
    """A statement's use of a buffer. `indices` is None where it may touch any element."""

    buffer: Buffer
    indices: tuple[Expr, ...] | None
    reads: bool
    writes: bool
    atomic: bool = False


# ---------------------------------------------------------------------------------- statements


@dataclass(frozen=True, eq=False, slots=True)
class Stmt:
    """A statement. A name that it defines lasts to the end of the body that holds it."""

    loc: Loc | None = field(default=None, kw_only=True)

    def effects(self) -> Iterator[Access]:
        """What it reads and writes, apart from the loads in its operands and the statements inside it."""
        return iter(())

    @property
    def traits(self) -> frozenset[Trait]:
        """Those of the primitive that it calls."""
        return frozenset()

    @property
    def orders(self) -> bool:
        """Whether it acquires or releases, and so speaks for accesses to all memory."""
        return self.order != "relaxed" if isinstance(self, Atomic) else Trait.FENCE in self.traits


Body = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Let(Stmt):
    var: Var
    value: Expr


@dataclass(frozen=True, eq=False, slots=True)
class Allocate(Stmt):
    """Bring a buffer into being, uninitialised unless `zeroed`.

    Global buffers (dense outputs and scratch) are allocated by host code. `offset` is a shared
    buffer's place in bytes, once placed.
    """

    buffer: Buffer
    zeroed: bool = False
    offset: int | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Store(Stmt):
    """Write one element; `value` has the buffer's dtype. Past a global tensor's edge it is dropped."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr

    def effects(self) -> Iterator[Access]:
        yield Access(self.buffer, self.indices, False, True)


MemoryOrder = Literal["relaxed", "acquire", "release", "acq_rel", "seq_cst"]
AtomicKind = Literal["add", "max", "min", "bitand", "bitor", "bitxor", "load", "store", "exch", "cas"]


@dataclass(frozen=True, eq=False, slots=True)
class Atomic(Stmt):
    """An indivisible access to a global or shared element of 16 bits or more.

    `result` receives the old value: 0 past a global tensor's edge. `load` has no `value`. `exch` and `cas`
    always have a result; `cas` writes only where the element has the bits of `expected`.
    In a `Parallel`, one without a result may update a fragment instead: that is a reducer.
    """

    kind: AtomicKind
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr | None
    order: MemoryOrder = "relaxed"
    result: Var | None = None
    expected: Expr | None = None

    def effects(self) -> Iterator[Access]:
        yield Access(self.buffer, self.indices, self.kind != "store", self.kind != "load", atomic=True)


@dataclass(frozen=True, eq=False, slots=True)
class Call(Stmt):
    """Call an entry of the primitive table."""

    name: str
    args: tuple[Expr, ...] = ()
    result: Var | None = None
    template: tuple[int | DType, ...] = ()

    @property
    def traits(self) -> frozenset[Trait]:
        return PRIMITIVES[self.name].traits


@dataclass(frozen=True, eq=False, slots=True)
class Extern(Call):
    """Call the user's own `function`, once for each thread or iteration; if it is `pure`, any number of times.

    `template` has the dtype of each operand, or of what it points at. If it `waits`, it may hold a block's barrier.
    With `constraints`, `function` is inline PTX, and they say how it takes the result, if any, and each operand.
    """

    function: str = ""
    pure: bool = False
    waits: bool = False
    constraints: tuple[str, ...] | None = None


@dataclass(frozen=True, eq=False, slots=True)
class If(Stmt):
    condition: Expr
    then: Body
    otherwise: Body = ()


Eviction = Literal["evict_first", "evict_last"]
EVICTIONS = {"evict_first": 1, "evict_last": 2}  # as the headers number them
LoopKind = Literal["serial", "unrolled", "rolled", "batched", "vector", "async"]


@dataclass(frozen=True, eq=False, slots=True)
class For(Stmt):
    """`for var in range(start, stop, step)`. The bounds have `var`'s dtype and hold no `Load`.

    Kinds and `stages` (T.Pipelined) change speed only: `batched` is unrolled a few iterations at a
    time, and `async` is a `vector` loop that only copies. A run-time step of zero makes no iteration.
    """

    var: Var
    start: Expr
    stop: Expr
    step: Expr
    body: Body
    kind: LoopKind = "serial"
    stages: int = 0
    eviction: Eviction | None = field(default=None, kw_only=True)  # of an `async` one, as on a Copy


@dataclass(frozen=True, eq=False, slots=True)
class Loop(Stmt):
    """Repeat until a `Break`. A `while` is a loop that begins by testing its condition."""

    body: Body


@dataclass(frozen=True, eq=False, slots=True)
class Break(Stmt):
    """Leave the innermost `For` or `Loop`; never a `Parallel` or a `Kernel`."""


@dataclass(frozen=True, eq=False, slots=True)
class Continue(Stmt):
    """Begin the next iteration of the innermost `For` or `Loop`."""


@dataclass(frozen=True, eq=False, slots=True)
class Barrier(Stmt):
    """Wait for the whole block; in a `WarpRole`, for its threads. Lowering gives one that is `named`: (id, threads).

    One that `joins` roles waits for the warps in that bit mask instead, each at a barrier with the same mask.
    Within a loop, the threads that have left it are not waited for.
    One that a pipeline has made for some `tiles` is needed only if threads meet in those.
    """

    named: tuple[int, int] | None = None
    joins: int = 0
    tiles: tuple[Buffer, ...] = ()


@dataclass(frozen=True, eq=False, slots=True)
class NamedBarrier(Stmt):
    """Each warp that gets here arrives at barrier `id`, whole, and if it `waits` stays until `count` threads have.

    The operands are int32s that hold no `Load`, and are equal within a warp.
    """

    id: Expr
    count: Expr
    waits: bool = True


@dataclass(frozen=True, eq=False, slots=True)
class Print(Stmt):
    """Print the parts and a newline, once per thread or iteration that gets here. Floats print as `%g`."""

    parts: tuple[str | Expr, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Assert(Stmt):
    """Fail if `condition` is false. Lowering adds the `place`: the thread's index, then the block's.

    One that is `assumed` is host code, made from a T.assume, and what it refuses is the call's arguments.
    One that is `implicit` is the front end's own, and `widen` drops it if the ranges of integers prove it.
    """

    condition: Expr
    message: str
    place: tuple[Expr, ...] = ()
    assumed: bool = False
    implicit: bool = False

    @property
    def failure(self) -> str:
        return f"assertion failed: {self.message}" if self.message else "assertion failed"


# Block-wide statements. Every thread of the block reaches them together, with equal operands, and
# none holds another. Their regions are never local. Each reads its operands before it writes.


@dataclass(frozen=True, eq=False, slots=True)
class Parallel(Stmt):
    """Run `body` once for each point below `extents` (which hold no `Load`), in no order.

    A `ThreadMap` as its `layout` says which threads run each point, and in which order. Without one, if the body
    uses per-thread state from outside, point k in row-major order runs on thread
    k % threads. `width` is the user's `coalesced_width`. Lowering fills in the rest: who runs
    which point, whether the body is a copy that may complete at a later `CpAsyncWait`, and the fragments
    that the body reduces into, each with its operator.
    """

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Body
    width: int | None = None
    layout: Layout | Sweep | ThreadMap | None = None
    asynchronous: bool = False
    reductions: tuple[tuple[Buffer, str], ...] = ()
    tma: bool | None = None  # this and the next two are as on a Copy
    eviction: Eviction | None = None
    unawaited: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class _Transfer(Stmt):
    src: Region
    dst: Region
    eviction: Eviction | None = field(default=None, kw_only=True)  # how soon L2 may drop what TMA or cp.async moves

    def effects(self) -> Iterator[Access]:
        yield Access(self.src.buffer, None, True, False)
        yield Access(self.dst.buffer, None, False, True)


@dataclass(frozen=True, eq=False, slots=True)
class Copy(_Transfer):
    """Copy between regions of equal shape, converting the dtype.

    `tma` asks for TMA wherever it is legal, or forbids it; None leaves it to the compiler.
    If `unawaited`, it may stay in flight: the program itself commits its group, and waits for that.
    """

    width: int | None = None
    tma: bool | None = None
    unawaited: bool = False
    layout: ThreadMap | None = field(default=None, kw_only=True)  # as on a Parallel


@dataclass(frozen=True, eq=False, slots=True)
class Fill(Stmt):
    """Set a region to `value`, which has the buffer's dtype and holds no `Load`."""

    dst: Region
    value: Expr

    def effects(self) -> Iterator[Access]:
        yield Access(self.dst.buffer, None, False, True)


@dataclass(frozen=True, eq=False, slots=True)
class Reduce(Stmt):
    """Reduce `src` along `axis` into `dst`, which lacks that axis. `op` is a key of `IDENTITIES`.

    Elements are converted to `dtypes.accumulator(src, dst)`, then made `absolute` if asked.
    Without `clear`, the old value of `dst` is combined in once, as it is.
    """

    op: str
    src: Region
    dst: Region
    axis: int
    clear: bool = True
    absolute: bool = False

    def effects(self) -> Iterator[Access]:
        yield Access(self.src.buffer, None, True, False)
        yield Access(self.dst.buffer, None, not self.clear, True)


@dataclass(frozen=True, eq=False, slots=True)
class Scan(Stmt):
    """An inclusive scan along `axis` between regions of equal shape, in `dtypes.accumulator(src, dst)`.

    Lowering makes it copies around a `BlockScan`.
    """

    op: str
    src: Region
    dst: Region
    axis: int
    reverse: bool = False

    def effects(self) -> Iterator[Access]:
        yield Access(self.src.buffer, None, True, False)
        yield Access(self.dst.buffer, None, False, True)


class Combine(NamedTuple):
    """An associative function of two tuples of scalars, which has no effects and reads no memory.

    Each of the `steps` names a value, in order. They and the `results` may use the operands, and the `free` variables.
    """

    earlier: tuple[Var, ...]
    later: tuple[Var, ...]
    results: tuple[Expr, ...]
    steps: tuple[tuple[Var, Expr], ...] = ()
    free: tuple[Var, ...] = ()
    commutes: bool = False

    @staticmethod
    def of(name: str, dtype: DType) -> Combine:
        """For a key of `IDENTITIES`."""
        a, b = Var("a", dtype), Var("b", dtype)
        return Combine((a,), (b,), (op(name, a, b),), commutes=True)


@dataclass(frozen=True, eq=False, slots=True)
class BlockScan(Stmt):
    """Scan `tiles`, which are whole fragments of one shape and the components of one tuple, in place along `axis`.

    It `leaves` in each element the combination of those before it, with itself or without. The `carries` are fragments
    that lack the axis. If it `continues`, they come before each line; otherwise an exclusive scan begins with 0. With
    `totals`, they receive the combination of each whole line. `captured` has the values of the free variables.
    """

    combine: Combine
    tiles: tuple[Region, ...]
    axis: int
    reverse: bool = False
    leaves: Literal["inclusive", "exclusive", "nothing"] = "inclusive"
    carries: tuple[Region, ...] = ()
    continues: Expr = FALSE
    totals: bool = False
    captured: tuple[Expr, ...] = ()

    def effects(self) -> Iterator[Access]:
        yield from (Access(tile.buffer, None, True, self.leaves != "nothing") for tile in self.tiles)
        yield from (Access(carry.buffer, None, self.continues != FALSE, self.totals) for carry in self.carries)


@dataclass(frozen=True, eq=False, slots=True)
class Sort(Stmt):
    """Put the least keys of each line along `axis` in `dst`, in rising order: as many as it has room for.

    A key has a uint32 in each region, the most significant first. The regions are whole fragments, to which lowering
    gives layouts of its own: no other sort and no GEMM may use them, and the program cannot pin them.
    """

    src: tuple[Region, ...]
    dst: tuple[Region, ...]
    axis: int

    def effects(self) -> Iterator[Access]:
        yield from (Access(region.buffer, None, True, False) for region in self.src)
        yield from (Access(region.buffer, None, False, True) for region in self.dst)


class GemmPlan(NamedTuple):
    """Lowering's choice of tensor-core instruction, and its warps down the rows and along the columns.

    `panels` has, for each operand that wgmma reads from shared memory, the layouts under which it can.
    """

    instruction: Literal["mma", "wgmma"]
    grid: tuple[int, int]
    panels: tuple[tuple[Panels, ...], ...] = ()


@dataclass(frozen=True, eq=False, slots=True)
class Gemm(Stmt):
    """c = (0 if clear else c) + a @ b, summed in `dtypes.accumulator(a, b, c)` and converted once.

    The regions are (M, K), (K, N) and (M, N), all constant; `c` is in a fragment. With `tf32`, the
    operands are 32-bit floats whose 13 low mantissa bits are ignored, as tensor cores ignore them.
    `clear` is a bool that holds no `Load`. If `asynchronous`, the program leaves the operands
    and `c` alone, but for further GEMMs into `c`, until a `WgmmaWait` covers it.
    With `metadata`, `a` is the (M, K / 2) that a sparse matrix keeps, and only those elements are multiplied.
    Each row of that region is integers whose nibbles, the lowest first, are as in `core.mma`; 0 counts as 0b0100.
    """

    a: Region
    b: Region
    c: Region
    clear: Expr = FALSE
    policy: Literal["square", "rows", "columns"] = "square"
    asynchronous: bool = False
    plan: GemmPlan | None = None
    tf32: bool = False
    metadata: Region | None = None
    packed: tuple[DType, ...] = ()  # from lowering: the 4-bit types of which `a` and `b` hold two along K in a byte

    def effects(self) -> Iterator[Access]:
        for region in filter(None, (self.a, self.b, self.metadata)):
            yield Access(region.buffer, None, True, False)
        yield Access(self.c.buffer, None, self.clear != TRUE, True)


# Hopper by hand. Roles run side by side, and only mbarriers order one's accesses against another's.


@dataclass(frozen=True, eq=False, slots=True)
class WarpRole(Stmt):
    """Only `count` threads from `first` on run `body`, and block-wide statements in it mean those threads.

    They are whole warps, or end with the block. Roles do not nest, and two that share a thread are equal. All threads
    meet before the first statement of the kernel's own body that holds a role, and after the last.
    Between them each role goes its own way: what is not in any role is scalar code that all of them run.
    Lowering adds the `thread` that numbers the role's from 0, and the `foreign` buffers, which others access too.
    """

    first: int
    count: int
    body: Body
    thread: Var | None = None
    foreign: frozenset[Buffer] = frozenset()
    lent: bool = False  # the program gave this work to more threads
    optional: bool = False  # a side of a branch, which the program would have run after those before it


@dataclass(frozen=True, eq=False, slots=True)
class MBarrierInit(Stmt):
    """Make mbarriers: `buffer` is shared uint64, with an element for each of `counts`, the arrivals per phase.

    It stands in the kernel's own body, before any role. They are ready in the whole cluster when first used.
    """

    buffer: Buffer
    counts: tuple[int, ...]


@dataclass(frozen=True, eq=False, slots=True)
class MBarrierArrive(Stmt):
    """Each thread that gets here arrives once: in its own block, or in block `rank` of the cluster.

    First it makes the phase wait for more `bytes`, or, `after_copies`, for its own cp.async copies so far.
    Unless it `counts`, that is all that it does.
    """

    mbarriers: Buffer
    index: Expr
    rank: Expr | None = None
    bytes: Expr | None = None
    after_copies: bool = False
    counts: bool = True


@dataclass(frozen=True, eq=False, slots=True)
class MBarrierWait(Stmt):
    """Each thread waits until the current phase, counted from 0, does not have this parity (an int32's low bit)."""

    mbarriers: Buffer
    index: Expr
    parity: Expr


@dataclass(frozen=True, eq=False, slots=True)
class TmaLoad(_Transfer):
    """Start a copy from global to shared memory, of one dtype. The mbarrier's phase cannot end until it has landed.

    The first thread of those that run it starts it. That thread `expects` its bytes, unless the program does, and
    `arrives`, or else must do so later. Given `leaders`, every such-manyth thread that gets here starts a copy
    of its own. With `multicast`, every block of the cluster runs it with equal operands, and each fetches a part
    for all. Of the blocks whose ranks are in `mask`, the first fetches for all, and the others only expect.
    """

    mbarriers: Buffer
    index: Expr
    multicast: bool = False
    panels: tuple[Panels, ...] = ()  # the tile's layouts under which TMA can make the copy, once lowering knows
    mask: int = 0
    leaders: int = 0
    expects: bool = True
    arrives: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class RemoteCopy(_Transfer):
    """Copy from shared memory to that of block `rank` of the cluster. Given `mbarriers`, then arrive there once."""

    rank: Expr
    mbarriers: Buffer | None = None
    index: Expr | None = None


@dataclass(frozen=True, eq=False, slots=True)
class ClusterBarrier(Stmt):
    """Each thread `arrives`, and `waits` until all the cluster's have. A `relaxed` arrival publishes nothing."""

    arrives: bool = True
    waits: bool = True
    relaxed: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class WgmmaWait(Stmt):
    """Wait until at most the `pending` newest asynchronous GEMMs are unfinished.

    Lowering adds the shared operands that are read until here, and the accumulators that become ready.
    """

    pending: int
    operands: tuple[Buffer, ...] = ()
    results: tuple[Buffer, ...] = ()

    def effects(self) -> Iterator[Access]:
        return (Access(buffer, None, True, False) for buffer in self.operands)


@dataclass(frozen=True, eq=False, slots=True)
class SetMaxNReg(Stmt):
    """Give each thread of a role `count` registers, a multiple of 8 from 24 to 256. It changes speed only."""

    count: int
    increase: bool


# Statements that only lowering makes.


@dataclass(frozen=True, eq=False, slots=True)
class TmaStore(_Transfer):
    """Start a copy from shared to global memory with TMA. A later pass places its wait."""

    panels: tuple[Panels, ...]
    unawaited: bool = False  # as on the Copy that it came from
    adds: bool = False  # each element to the tensor's, as a relaxed atomic


@dataclass(frozen=True, eq=False, slots=True)
class ThreadCode(Stmt):
    """Block-wide work, already written per thread, that needs no barrier inside it."""

    body: Body


@dataclass(frozen=True, eq=False, slots=True)
class CpAsyncWait(Stmt):
    """Wait until at most `pending` groups of this thread's asynchronous copies, into `buffers`, are in flight."""

    pending: int
    buffers: tuple[Buffer, ...]

    def effects(self) -> Iterator[Access]:
        return (Access(buffer, None, False, True) for buffer in self.buffers)


@dataclass(frozen=True, eq=False, slots=True)
class Check(Stmt):
    """The emulator faults with `message` if `condition` is false. The GPU's code has no trace of it."""

    condition: Expr
    message: str


BLOCK_WIDE = (
    Parallel, Copy, Fill, Reduce, Scan, Gemm, TmaLoad, TmaStore, WgmmaWait, SetMaxNReg, ThreadCode, CpAsyncWait,
    RemoteCopy, BlockScan, Sort,
)  # fmt: skip
ARRIVALS = MBarrierArrive, NamedBarrier  # other warp roles may go on from these, and see what came before
WAITS = MBarrierWait, NamedBarrier

# ---------------------------------------------------------------------------------- programs


@dataclass(frozen=True, eq=False, slots=True)
class Kernel(Stmt):
    """A `T.Kernel` block in host code. `grid` (1 to 3 host values) and `threads` (always 3) list x first.

    `panel` is T.use_swizzle: blocks are ordered in panels this many rows (or columns) wide; 0 is off.
    `cluster` neighbouring blocks run together, in a box of `cluster_dims`, which must divide the grid.
    If it is `cooperative`, all its blocks run at once, so that they can wait for each other.
    If it `has_returns`, barriers and lane masks leave out the threads that do not come to them.
    """

    name: str
    grid: tuple[Expr, ...]
    blocks: tuple[Var, ...]
    threads: tuple[int, ...]
    thread_ids: tuple[Var, ...]
    body: Body
    panel: int = 0
    panel_order: Literal["row", "column"] = "row"
    cluster: int = 1
    hints: Hints = field(default=Hints(), kw_only=True)
    cooperative: bool = field(default=False, kw_only=True)
    has_returns: bool = field(default=False, kw_only=True)
    cluster_yz: tuple[int, ...] = (1, 1)

    @property
    def cluster_dims(self) -> tuple[int, ...]:
        return self.cluster // math.prod(self.cluster_yz), *self.cluster_yz


class PrintBuffer(NamedTuple):
    """How a function's prints and assertions reach the host, which knows each by its position in `entries`.

    `var` is the last parameter: an address, or 0 if nobody reads. If `stops`, a thread that fails may end alone.
    """

    var: Var
    entries: tuple[Print | Assert, ...]
    stops: bool


@dataclass(frozen=True, eq=False, slots=True)
class Function:
    """A `__global__` function in thread IR. `thread` and `blocks` stand for threadIdx.x and blockIdx."""

    name: str
    threads: int
    thread: Var
    blocks: tuple[Var, ...]
    shared_bytes: int
    body: Body
    restrict: frozenset[Buffer]  # parameters whose memory nothing writes during the launch
    min_blocks_per_sm: int = 0  # that must fit an SM, which sets the registers of a thread; 0 leaves it to ptxas
    cluster: int = 1
    print_buffer: PrintBuffer | None = None
    cooperative: bool = field(default=False, kw_only=True)
    cluster_yz: tuple[int, ...] = (1, 1)

    @property
    def cluster_dims(self) -> tuple[int, ...]:
        return self.cluster // math.prod(self.cluster_yz), *self.cluster_yz


class Argument(NamedTuple):
    """A device parameter, and the host expression or the program's tensor that fills it."""

    parameter: Var | Buffer | TensorMap
    value: Expr | Buffer


@dataclass(frozen=True, eq=False, slots=True)
class Launch(Stmt):
    """What lowering leaves of a `Kernel`. The C signature and the packer are both printed from `arguments`.

    `grid` is three host values. If one is below 1, nothing is launched. Only x can be too large.
    """

    function: Function
    grid: tuple[Expr, ...]
    arguments: tuple[Argument, ...]


class Source(NamedTuple):
    """The user's own CUDA C. `start` is where its first line stands, and `loc` where it was imported."""

    text: str
    start: Loc
    loc: Loc


@dataclass(frozen=True, eq=False)
class Program:
    """A host function.

    `sizes` are the T.dynamic variables: each is the whole of some extent or stride of a tensor
    parameter, or is a parameter itself. Host code is `Let`, `If`, loops and jumps, `Assert`,
    `Print`, mutable scalars, `Allocate` of global buffers, and `Kernel` or `Launch`. `results`
    are parameters or buffers allocated at the top level of `body`.
    """

    name: str
    params: tuple[Var | Buffer, ...]
    sizes: tuple[Var, ...]
    body: Body
    results: tuple[Buffer, ...] = ()
    loc: Loc | None = None
    sources: tuple[Source, ...] = ()
    options: Options = Options()  # what the function says of its own compilation; the caller's go over them
    pointers: frozenset[str] = frozenset()  # the parameters that take either an array or its address
    inferred: frozenset[str] = frozenset()  # the sizes that the trace took as Python ints, and that still mean those

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        """The tensor parameters, then the buffers that the top level allocates."""
        allocated = [stmt.buffer for stmt in self.body if isinstance(stmt, Allocate) and stmt.buffer.scope == "global"]
        return (*(param for param in self.params if isinstance(param, Buffer)), *allocated)


class Remark(NamedTuple):
    """A line of `explain()`. Its `id` outlasts its wording. A `fallback` tells of a fast path that declined."""

    id: str
    loc: Loc | None
    text: str
    fallback: bool = False
