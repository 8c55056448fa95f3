"""The IR: frozen nodes for both levels, and what each reads and writes.

Tile IR is what the front end makes and the interpreter runs. Lowering replaces its block-wide
statements by thread IR, in which every buffer is flat and every access is in bounds. The two
levels share expressions and control flow. Expressions have no side effects; nodes other than
`Var` and `Buffer` compare by value if they are expressions, and by identity if statements.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytile import dtypes
from pytile.conversions import python_value, scalar
from pytile.dtypes import DType
from pytile.errors import Loc
from pytile.layout import Layout, Sweep
from pytile.operators import OPERATORS, evaluate

# ---------------------------------------------------------------------------------- expressions


class Expr:
    """A scalar value. The arithmetic operators are for indices: they build integer expressions."""

    __slots__ = ()
    dtype: DType

    def __add__(self, other: Expr | int) -> Expr:
        return index_op("add", self, other)

    def __radd__(self, other: int) -> Expr:
        return index_op("add", self, other)

    def __sub__(self, other: Expr | int) -> Expr:
        return index_op("sub", self, other)

    def __rsub__(self, other: int) -> Expr:
        return index_op("sub", other, self)

    def __mul__(self, other: Expr | int) -> Expr:
        return index_op("mul", self, other)

    def __rmul__(self, other: int) -> Expr:
        return index_op("mul", self, other)

    def __floordiv__(self, other: Expr | int) -> Expr:
        return index_op("floordiv", self, other)

    def __mod__(self, other: Expr | int) -> Expr:
        return index_op("mod", self, other)


@dataclass(frozen=True, eq=False, slots=True)
class Var(Expr):
    """An immutable scalar, defined once. `name` is a hint for the printer and need not be unique."""

    name: str
    dtype: DType = dtypes.int32


@dataclass(frozen=True, eq=False, slots=True)
class Const(Expr):
    """A value that `dtype` holds exactly. Make one with `const`."""

    value: int | float
    dtype: DType

    def __hash__(self) -> int:
        return hash(self.value) if self.value == self.value else 0

    def __eq__(self, other: object) -> bool:
        if type(other) is not Const or self.dtype is not other.dtype:
            return False
        return repr(self.value) == repr(other.value) if self.dtype.is_float else self.value == other.value


@dataclass(frozen=True, eq=False, slots=True)
class Op(Expr):
    """An entry of the operator table, or `cast`, `reinterpret` or `select`. Make one with `op`.

    `exact` is set in thread IR where ranges prove that C's own integer operator gives the value.
    """

    name: str
    args: tuple[Expr, ...]
    dtype: DType
    exact: bool = False
    _hash: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.name, self.args)))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Op, (self.name, self.args, self.dtype, self.exact)  # the hash is of this process alone

    def __eq__(self, other: object) -> bool:
        return self is other or (
            type(other) is Op
            and self._hash == other._hash
            and (self.name, self.dtype, self.exact, self.args) == (other.name, other.dtype, other.exact, other.args)
        )


@dataclass(frozen=True, slots=True)
class Load(Expr):
    """One element. Past a global tensor's edge, on any axis, it is 0."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.buffer.dtype


@dataclass(frozen=True, slots=True)
class Address(Expr):
    """A pointer to an element: an operand of `Call`, which reads, writes or updates from there on."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    mode: Literal["read", "write", "update"] = "read"

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.buffer.dtype


@dataclass(frozen=True, slots=True)
class Combiner(Expr):
    """A binary operator as a function: an operand of `Call`."""

    name: str
    dtype: DType


@dataclass(frozen=True, slots=True)
class TensorMap(Expr):
    """The copy engine's description of a global tensor: an operand of `Call`, and a kernel parameter.

    `box` has an extent for each axis of the tensor, in the same order. `swizzle` is 0, 32, 64 or 128 bytes.
    """

    tensor: Buffer
    box: tuple[int, ...]
    swizzle: int

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.tensor.dtype


_COMMON = {n: Const(n, dtypes.int32) for n in (*range(257), *(2**k for k in range(9, 31)))}  # in nearly every index


def const(value: int | float, dtype: DType | None = None) -> Const:
    """A number converted to `dtype`. An int without one is an int32 if it fits, else an int64."""
    if type(value) is int and (dtype is None or dtype is dtypes.int32) and value in _COMMON:
        return _COMMON[value]
    if dtype is None:
        dtype = dtypes.int32 if dtypes.int32.min <= value <= dtypes.int32.max else dtypes.int64
    if dtype.is_integer and isinstance(value, int):
        return Const(dtype.wrap(value), dtype)
    return Const(python_value(scalar(value, dtype), dtype), dtype)


TRUE, FALSE = Const(True, dtypes.bool_), Const(False, dtypes.bool_)
ZERO, ONE = const(0), const(1)
_INTEGER_FOLDS = {
    name: eval(f"lambda a, b=0: {operator.python.format('a', 'b')}")
    for name, operator in OPERATORS.items()
    if operator.python
}


def op(name: str, *args: Expr, dtype: DType | None = None) -> Expr:
    """An operation on operands of one dtype, folded if constant. `dtype` is for `cast` and `reinterpret`."""
    first = args[0]
    if name == "select":
        if isinstance(first, Const):
            return args[1] if first.value else args[2]
        return Op(name, args, args[1].dtype)
    if dtype is None:
        dtype = dtypes.bool_ if OPERATORS[name].compares else first.dtype
    elif dtype is first.dtype and name in ("cast", "reinterpret"):
        return first
    if type(first) is not Const and name not in ("and", "or"):
        return Op(name, args, dtype)
    values = [arg.value for arg in args if type(arg) is Const]
    if len(values) < len(args):
        if values and name in ("and", "or"):
            unknown = args[1] if isinstance(first, Const) else first
            return unknown if values[0] == (name == "and") else Const(name == "or", dtype)
        return Op(name, args, dtype)
    if first.dtype.is_integer and name in _INTEGER_FOLDS:
        folded = _INTEGER_FOLDS[name](*values)
        return Const(dtype.wrap(folded) if dtype.is_integer else folded, dtype)
    value = python_value(evaluate(name, [scalar(value, first.dtype) for value in values], dtype), dtype)
    if name == "reinterpret" and value != value:
        return Op(name, args, dtype)  # a Python float would not keep the NaN's bits
    return Const(value, dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    return op("cast", value, dtype=dtype)


def as_index(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else const(value)


def index_op(name: str, left: Expr | int, right: Expr | int) -> Expr:
    """A binary operation on indices, in the wider of their types, without the identities x + 0 and x * 1."""
    a, b = as_index(left), as_index(right)
    if a.dtype is not b.dtype:
        common = dtypes.promote(a.dtype, b.dtype)
        a, b = cast(a, common), cast(b, common)
    if type(a) is Const and name in ("add", "mul"):
        a, b = b, a
    if type(b) is Const:
        if (b.value == 0 and name in ("add", "sub")) or (b.value == 1 and name in ("mul", "floordiv")):
            return a
        if (b.value == 0 and name == "mul") or (b.value == 1 and name == "mod"):
            return Const(0, a.dtype)
    return op(name, a, b)


def product(factors: Iterable[Expr]) -> Expr:
    result: Expr = ONE
    for factor in factors:
        result = result * factor
    return result


def less(a: Expr | int, b: Expr | int) -> Expr:
    return index_op("lt", a, b)


def equal(a: Expr | int, b: Expr | int) -> Expr:
    return index_op("eq", a, b)


def all_of(*conditions: Expr) -> Expr:
    result: Expr = TRUE
    for condition in dict.fromkeys(conditions):
        result = op("and", result, condition)
    return result


def static(value: Expr) -> int | None:
    """The value of an integer constant; None for anything else."""
    return int(value.value) if type(value) is Const and not value.dtype.is_float else None


# ---------------------------------------------------------------------------------- memory

Scope = Literal["global", "shared", "fragment", "local"]


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """An array. Only a global one has `strides` (in elements) and may have a run-time shape.

    A fragment is one tile spread over the block's registers; a local is per thread, and a mutable
    scalar is a local of shape (). `base` is the global tensor whose memory this one views.
    An `addressed` one is pointed into by an `Extern`, and so must lie in row-major order.
    A `scratch` one is the front end's own, so the program cannot place its barriers.
    """

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    scope: Scope
    strides: tuple[Expr, ...] = ()
    base: Buffer | None = None
    addressed: bool = False
    scratch: bool = False

    @property
    def storage(self) -> Buffer:
        return self.base or self

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape of an on-chip buffer."""
        return tuple(int(extent.value) for extent in self.shape if isinstance(extent, Const))

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def in_memory(self) -> bool:
        """Whether other threads can see it."""
        return self.scope in ("global", "shared")


def on_chip(name: str, dtype: DType, extents: Sequence[int], scope: Scope) -> Buffer:
    return Buffer(name, dtype, tuple(map(const, extents)), scope)


def dense_strides(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    strides: list[Expr] = [ONE]
    for extent in reversed(shape[1:]):
        a, b = static(extent), static(strides[0])
        strides.insert(0, extent * strides[0] if a is None or b is None else const(a * b))
    return tuple(strides[: len(shape)])


class Span(NamedTuple):
    """One axis of a region: it walks the buffer's `axis` in `extent` steps of `step`, which may be negative."""

    axis: int
    extent: Expr
    step: int = 1


@dataclass(frozen=True, slots=True)
class Region:
    """A box of a buffer, seen as a tile with one axis per span. A transposed view has its spans swapped.

    Origins and extents hold no `Load`. An extent below zero counts as zero.
    """

    buffer: Buffer
    origin: tuple[Expr, ...]
    spans: tuple[Span, ...]

    @staticmethod
    def whole(buffer: Buffer) -> Region:
        return Region(buffer, (ZERO,) * len(buffer.shape), tuple(Span(*span) for span in enumerate(buffer.shape)))

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(span.extent for span in self.spans)

    def at(self, coordinates: Sequence[Expr]) -> tuple[Expr, ...]:
        """The buffer's indices for a position in the tile. Every operation addresses its regions through this."""
        indices = list(self.origin)
        for span, coordinate in zip(self.spans, coordinates, strict=True):
            indices[span.axis] = indices[span.axis] + coordinate * span.step
        return tuple(indices)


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
AtomicKind = Literal["add", "max", "min", "bitand", "bitor", "bitxor", "load", "store"]


@dataclass(frozen=True, eq=False, slots=True)
class Atomic(Stmt):
    """An indivisible access to a global or shared element of 16 bits or more.

    `result` receives the old value: 0 past a global tensor's edge. `load` has no `value`.
    In a `Parallel`, one without a result may update a fragment instead: that is a reducer.
    """

    kind: AtomicKind
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr | None
    order: MemoryOrder = "relaxed"
    result: Var | None = None

    def effects(self) -> Iterator[Access]:
        yield Access(self.buffer, self.indices, self.kind != "store", self.kind != "load", atomic=True)


@dataclass(frozen=True, eq=False, slots=True)
class Call(Stmt):
    """Call an entry of the primitive table. `callbacks` holds `Callback` nodes, passed after `args`."""

    name: str
    args: tuple[Expr, ...] = ()
    result: Var | None = None
    template: tuple[int | DType, ...] = ()
    callbacks: Body = ()


@dataclass(frozen=True, eq=False, slots=True)
class Extern(Call):
    """Call the user's own `function`, once for each thread or iteration; if it is `pure`, any number of times.

    `template` has the dtype of each operand, or of what it points at. If it `waits`, it may hold a block's barrier.
    """

    function: str = ""
    pure: bool = False
    waits: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class If(Stmt):
    condition: Expr
    then: Body
    otherwise: Body = ()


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
    """Wait for the whole block; inside a `Role`, for its threads. Lowering names a role's `team`: (id, threads)."""

    team: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Print(Stmt):
    """Print the parts and a newline, once per thread or iteration that gets here. Floats print as `%g`."""

    parts: tuple[str | Expr, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Assert(Stmt):
    """Fail if `condition` is false. Lowering adds the `place`: the thread's index, then the block's."""

    condition: Expr
    message: str
    place: tuple[Expr, ...] = ()

    @property
    def failure(self) -> str:
        return f"assertion failed: {self.message}" if self.message else "assertion failed"


# Block-wide statements. Every thread of the block reaches them together, with equal operands, and
# none holds another. Their regions are never local. Each reads its operands before it writes.


@dataclass(frozen=True, eq=False, slots=True)
class Parallel(Stmt):
    """Run `body` once for each point below `extents` (which hold no `Load`), in no order.

    If the body uses per-thread state from outside, point k in row-major order runs on thread
    k % threads. `width` is the user's `coalesced_width`. Lowering fills in the rest: who runs
    which point, whether the body is a copy that may complete at a later `Wait`, and the fragments
    that the body reduces into, each with its operator.
    """

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Body
    width: int | None = None
    layout: Layout | Sweep | None = None
    asynchronous: bool = False
    folds: tuple[tuple[Buffer, str], ...] = ()
    tma: bool | None = None  # as on the Copy that it came from


@dataclass(frozen=True, eq=False, slots=True)
class Copy(Stmt):
    """Copy between regions of equal shape, converting the dtype.

    `tma` asks for the copy engine wherever it is legal, or forbids it; None leaves it to the compiler.
    """

    src: Region
    dst: Region
    width: int | None = None
    tma: bool | None = None

    def effects(self) -> Iterator[Access]:
        yield Access(self.src.buffer, None, True, False)
        yield Access(self.dst.buffer, None, False, True)


@dataclass(frozen=True, eq=False, slots=True)
class Fill(Stmt):
    """Set a region to `value`, which has the buffer's dtype and holds no `Load`."""

    dst: Region
    value: Expr

    def effects(self) -> Iterator[Access]:
        yield Access(self.dst.buffer, None, False, True)


@dataclass(frozen=True, eq=False, slots=True)
class Reduce(Stmt):
    """Fold `src` along `axis` into `dst`, which lacks that axis. `op` is a key of `IDENTITIES`.

    Elements are converted to `dtypes.accumulator(src, dst)`, then made `absolute` if asked.
    Without `clear`, the old value of `dst` is folded in once, as it is.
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
    """An inclusive scan along `axis` between regions of equal shape, in `dtypes.accumulator(src, dst)`."""

    op: str
    src: Region
    dst: Region
    axis: int
    reverse: bool = False

    def effects(self) -> Iterator[Access]:
        yield Access(self.src.buffer, None, True, False)
        yield Access(self.dst.buffer, None, False, True)


class GemmPlan(NamedTuple):
    """Lowering's choice of tensor-core instruction, and its warps down the rows and along the columns."""

    instruction: Literal["mma", "wgmma"]
    grid: tuple[int, int]


@dataclass(frozen=True, eq=False, slots=True)
class Gemm(Stmt):
    """c = (0 if clear else c) + a @ b, summed in `dtypes.accumulator(a, b, c)` and converted once.

    The regions are (M, K), (K, N) and (M, N), all constant; `c` is in a fragment. If both
    operands are tfloat32 their 13 low mantissa bits are ignored, as tensor cores ignore them.
    `clear` is a bool that holds no `Load`. If `asynchronous`, the program leaves the operands
    and `c` alone, but for further GEMMs into `c`, until a `WaitGemms` covers it.
    """

    a: Region
    b: Region
    c: Region
    clear: Expr = FALSE
    policy: Literal["square", "rows", "columns"] = "square"
    asynchronous: bool = False
    plan: GemmPlan | None = None

    def effects(self) -> Iterator[Access]:
        yield Access(self.a.buffer, None, True, False)
        yield Access(self.b.buffer, None, True, False)
        yield Access(self.c.buffer, None, self.clear != TRUE, True)


# Hopper by hand. Roles run side by side, and only mbarriers order one's accesses against another's.


@dataclass(frozen=True, eq=False, slots=True)
class Role(Stmt):
    """Only `count` threads from `first` on run `body`, and block-wide statements in it mean those threads.

    Both are multiples of 32. Roles do not nest, and two that share a thread are equal. All threads
    meet before the first statement of the kernel's own body that holds a role, and after the last.
    Between them each role goes its own way: what is not in any role is scalar code that all of them run.
    """

    first: int
    count: int
    body: Body


@dataclass(frozen=True, eq=False, slots=True)
class Signals(Stmt):
    """Make mbarriers: `buffer` is shared uint64, with an element for each of `counts`, the arrivals per phase.

    It stands in the kernel's own body, before any role. They are ready in the whole cluster when first used.
    """

    buffer: Buffer
    counts: tuple[int, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Arrive(Stmt):
    """Each thread that gets here arrives once: in its own block, or in block `rank` of the cluster."""

    signals: Buffer
    index: Expr
    rank: Expr | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Await(Stmt):
    """Each thread waits until the current phase, counted from 0, does not have this parity (an int32's low bit)."""

    signals: Buffer
    index: Expr
    parity: Expr


@dataclass(frozen=True, eq=False, slots=True)
class BulkLoad(Stmt):
    """Start a copy from global to shared memory, of one dtype. The mbarrier's phase cannot end until it has landed.

    It is no arrival, and the first thread of those that run it must still arrive. With `multicast`,
    every block of the cluster runs it with equal operands, and each fetches a part for all.
    """

    src: Region
    dst: Region
    signals: Buffer
    index: Expr
    multicast: bool = False

    def effects(self) -> Iterator[Access]:
        yield Access(self.src.buffer, None, True, False)
        yield Access(self.dst.buffer, None, False, True)


@dataclass(frozen=True, eq=False, slots=True)
class WaitGemms(Stmt):
    """Wait until at most the `pending` newest asynchronous GEMMs are unfinished.

    Lowering adds the shared operands that are read until here, and the accumulators that become ready.
    """

    pending: int
    operands: tuple[Buffer, ...] = ()
    results: tuple[Buffer, ...] = ()

    def effects(self) -> Iterator[Access]:
        return (Access(buffer, None, True, False) for buffer in self.operands)


@dataclass(frozen=True, eq=False, slots=True)
class SetRegisters(Stmt):
    """Give each thread of a role `count` registers, a multiple of 8 from 24 to 256. It changes speed only."""

    count: int
    increase: bool


# Statements that only lowering makes.


@dataclass(frozen=True, eq=False, slots=True)
class BulkStore(Stmt):
    """Start a copy from shared to global memory with the copy engine. The barrier pass places its wait."""

    src: Region
    dst: Region

    def effects(self) -> Iterator[Access]:
        yield Access(self.src.buffer, None, True, False)
        yield Access(self.dst.buffer, None, False, True)


@dataclass(frozen=True, eq=False, slots=True)
class Phase(Stmt):
    """Block-wide work, already written per thread, that needs no barrier inside it."""

    body: Body


@dataclass(frozen=True, eq=False, slots=True)
class Callback(Stmt):
    """A function that a header calls, with each of `vars` at least 0 and below its extent."""

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Body


@dataclass(frozen=True, eq=False, slots=True)
class Wait(Stmt):
    """Wait until at most `pending` groups of this thread's asynchronous copies, into `buffers`, are in flight."""

    pending: int
    buffers: tuple[Buffer, ...]

    def effects(self) -> Iterator[Access]:
        return (Access(buffer, None, False, True) for buffer in self.buffers)


BLOCK_WIDE = (Parallel, Copy, Fill, Reduce, Scan, Gemm, BulkLoad, BulkStore, WaitGemms, SetRegisters, Phase, Wait)

# ---------------------------------------------------------------------------------- programs


@dataclass(frozen=True, eq=False, slots=True)
class Kernel(Stmt):
    """A `T.Kernel` block in host code. `grid` (1 to 3 host values) and `threads` (always 3) list x first.

    `panel` is T.use_swizzle: blocks are ordered in panels this many rows (or columns) wide; 0 is off.
    `cluster` neighbouring blocks along x run together; it must divide the grid's x.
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


class Journal(NamedTuple):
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
    min_blocks: int = 0  # that must fit a multiprocessor, which sets the registers of a thread; 0 leaves it to ptxas
    cluster: int = 1
    journal: Journal | None = None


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

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        """The tensor parameters, then the buffers that the top level allocates."""
        allocated = [stmt.buffer for stmt in self.body if isinstance(stmt, Allocate) and stmt.buffer.scope == "global"]
        return (*(param for param in self.params if isinstance(param, Buffer)), *allocated)


class Remark(NamedTuple):
    """A line of `explain()`. A `fallback` tells of a fast path that declined."""

    loc: Loc | None
    text: str
    fallback: bool = False
