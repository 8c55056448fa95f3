"""A program being written: its lines, its parameters, and what is in scope at the end of it.

Results are exact by construction. Every value has a `limit`: if that is finite, the value is a whole
number of at most that magnitude. Sums and products of floats, whose order and fusing are the
compiler's choice, are only written where the limits show that nothing rounds.
"""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pytile.core import dtypes

WILD = math.inf
EXACT = 1 << 23  # float32 adds whole numbers below this without rounding
MOST_ELEMENTS = 2048
DTYPES = [dtypes.float32] * 5 + [dtypes.int32] * 4 + [dtypes.float16] * 3 + list(dtypes.ALL)
_SCOPES = ["fragment"] * 3 + ["shared"] * 2 + ["global"]
_TVM_SCOPES = {"shared": "shared.dyn", "fragment": "local.fragment", "local": "local"}
_FINITE = {dtypes.float8_e4m3fn: 256, dtypes.float8_e5m2: 1 << 15, dtypes.float16: 1 << 15}


def converted(limit, dtype):
    """The limit of a value after a cast to `dtype`."""
    if dtype.is_float:
        return WILD if limit > _FINITE.get(dtype, EXACT) else 1 << (max(limit, 1) - 1).bit_length()
    return min(limit, -dtype.min) if dtype.min else dtype.max


class Index(NamedTuple):
    """An integer expression and its range. It is `varying` if it may differ between threads."""

    text: str
    low: int
    high: int
    varying: bool = False


class Value(NamedTuple):
    text: str
    dtype: dtypes.DType
    limit: float
    varying: bool = False
    mutable: bool = False


@dataclass(eq=False)
class Buffer:
    """`prefix` holds the leading indices that keep each block to its own part of a global tensor."""

    name: str
    scope: str
    shape: tuple
    dtype: dtypes.DType
    limit: float
    spare: float = 0  # the part of the limit that is kept for accumulating
    prefix: tuple = ()
    writable: bool = True
    dynamic: bool = False
    unread: bool = False

    def __post_init__(self):
        self.storage = self.name  # equal for arguments that overlap
        self.room = self.limit - self.spare

    def accepts(self, limit):
        return self.writable and converted(limit, self.dtype) <= self.room

    def at(self, indices):
        return f"{self.name}[{', '.join((*self.prefix, *indices))}]"


@dataclass
class Scope:
    buffers: list = field(default_factory=list)
    indices: list = field(default_factory=list)
    values: list = field(default_factory=list)
    point: tuple = ()  # the variables of the T.Parallel around this, or the thread's number
    claims: dict = field(default_factory=dict)  # storage -> the one (buffer, element) that may be read, or None
    targets: tuple = ()  # the (buffer, element) pairs that this iteration or thread owns
    personal: bool = False  # it may use what differs between threads
    jumps: bool = False  # it may break or continue
    repeats: int = 1  # the most times that one block runs it
    slot: Index = Index("0", 0, 0)  # tells apart the blocks, and some iterations of the loops around it
    depth: int = 0


class Draft:
    """`between(low, high)` is the one source of choices. Lower answers give simpler programs."""

    def __init__(self, between):
        self.between = between
        self.lines, self.header, self.parameters, self.arguments = [], [], [], {}
        self.scope, self.features, self.names = Scope(), set(), 0
        self.friendly = self.chance(55)  # aligned shapes and offsets, which the fast paths need
        self.hopper = self.friendly and self.chance(50)  # whole warpgroups, and tiles that wgmma and TMA take
        self.palette = [self.new_extent() for _ in range(3)]
        self.favourite = self.pick(*DTYPES)
        self.scopes = self.pick(*[_SCOPES] * 3, ["fragment"], ["shared"], ["shared", "global"])
        self.reuse = self.pick(45, 90)  # the percentage of writes that go to a buffer that exists, if one fits
        self.kinds = []  # of the steps that it is made of
        # Of the kernel being written: the block's and the thread's number, and how often it is launched.
        self.block = self.thread = Index("0", 0, 0)
        self.threads = self.launches = 1
        self.finished = []  # the tensors that it writes, as later kernels see them

    # ------------------------------------------------------------------ choices

    def chance(self, percent):
        return self.between(0, 99) >= 100 - percent

    @property
    def respells(self):
        """True now and then, for a construct that has a second spelling."""
        return self.names % 7 == 0

    def rarely(self, percent):
        """The chance of an obstacle to Hopper's paths, which a program takes only if it has none of many."""
        return percent // 4 if self.hopper else percent

    def pick(self, *options):
        return options[self.between(0, len(options) - 1)]

    def shuffled(self, items):
        items = list(items)
        return [items.pop(self.between(0, len(items) - 1)) for _ in range(len(items))]

    def new_extent(self):
        if self.hopper:
            return self.pick(16, 32, 64, 64, 8)
        if self.friendly:
            return self.pick(8, 16, 16, 32, 32, 64, 64, 4, 24, 48, 128)
        return self.pick(self.between(1, 9), self.between(1, 40), self.pick(16, 31, 32, 33, 64, 67, 97, 130, 257))

    def extent(self):
        return self.new_extent() if self.chance(15) else self.pick(*self.palette)

    def shape(self):
        shape = [self.extent() for _ in range(self.pick(1, 2, 2, 2, 2, 3))]
        if len(shape) == 1 and self.chance(30):
            shape[0] *= self.pick(4, 8, 16, 33)
        while math.prod(shape) > MOST_ELEMENTS:
            shape[next(axis for axis, extent in enumerate(shape) if extent > 3)] //= 2
        return tuple(shape)

    def dtype(self):
        return self.pick(*DTYPES) if self.chance(45) else self.favourite

    # ------------------------------------------------------------------ text

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def emit(self, line, *features):
        self.lines.append("    " * (self.scope.depth + 1) + line)
        self.features.update(features)

    @contextmanager
    def nested(self, header, *features, **changes):
        """An indented block. What it defines goes out of scope at its end."""
        self.emit(f"{header}:", *features)
        outer = self.scope
        lists = {name: list(getattr(outer, name)) for name in ("buffers", "indices", "values")}
        self.scope = replace(outer, depth=outer.depth + 1, **lists, **changes)
        before = len(self.lines)
        yield self.scope
        if len(self.lines) == before:
            self.emit("pass")
        self.scope = outer

    def bind(self, index):
        """A name for the value that `index` has here."""
        name = self.name("x")
        self.emit(f"{name} = {index.text}")
        return index._replace(text=name)

    # ------------------------------------------------------------------ parameters and buffers

    def scalar(self, value):
        """A number that the compiler does not know."""
        name = self.name("n")
        self.parameters.append(f"{name}: T.{self.pick(*['int32'] * 7, 'int64')}")
        self.arguments[name] = value
        return Index(name, value, value)

    def size(self, feature):
        name = self.name("d")
        self.header.append(f'{name} = T.dynamic("{name}", "{self.pick(*["int32"] * 7, "int64")}")')
        self.features.add(feature)
        return name

    def tensor(self, shape, dtype, limit, spare=0, lead=None, writable=True, alias=None):
        """A tensor parameter full of random values. With a `lead`, it has one such tile for each value of that."""
        name, odd = self.name("G"), self.rarely(5) if self.friendly else 18
        prefix, whole = ((lead.text,), (lead.high + 1, *shape)) if lead and lead.high else ((), tuple(shape))
        sizes = [self.size("dynamic shape") if self.chance(12) else str(extent) for extent in whole]
        argument = {"shape": whole, "dtype": str(dtype), "limit": None if limit == WILD else limit - spare}
        declared = f"({', '.join(sizes)},)"
        if alias:
            argument |= {"inside": alias.name, "offset": self.pick(0, 0, 1, 8, self.between(0, 16))}
            self.features.add("aliased arguments")
        elif self.chance(odd):
            argument["offset"] = self.between(1, 7)
            self.features.add("unaligned argument")
        if not alias and self.chance(self.rarely(12)):
            argument["strides"] = self._strides(whole)
            known = (s > 0 and self.chance(60) for s in argument["strides"])
            strides = [str(s) if k else self.size("dynamic stride") for s, k in zip(argument["strides"], known)]
            self.parameters.append(f'{name}: T.StridedTensor({declared}, ({", ".join(strides)},), "{dtype}")')
            self.features.add("strided argument")
        else:
            self.parameters.append(f'{name}: T.{"Buffer" if self.respells else "Tensor"}({declared}, "{dtype}")')
        self.arguments[name] = argument
        self.features.add(str(dtype))
        dynamic = not all(map(str.isdigit, sizes))
        buffer = Buffer(name, "global", tuple(shape), dtype, limit, spare, prefix, writable, dynamic)
        if writable:
            self.finished.append(Buffer(name, "global", whole, dtype, limit, writable=False, dynamic=dynamic))
        return buffer

    def _strides(self, shape):
        axes = self.shuffled(range(len(shape))) if self.chance(30) else range(len(shape))[::-1]
        strides, step = [0] * len(shape), self.pick(1, 1, 1, 2)
        for axis in axes:
            strides[axis] = -step if self.chance(8) else step
            step = step * shape[axis] + self.pick(0, 8, 16, 1, 3)
        return tuple(strides)

    def input(self, shape, dtype=None, limit=None):
        """A tensor that nothing writes."""
        dtype = dtype or self.dtype()
        limit = limit or self.pick(4, 4, 4, 64, WILD)
        return self.tensor(shape, dtype, min(limit, converted(limit, dtype)), writable=False)

    def allocate(self, scope, shape, dtype, limit, spare=0):
        """A buffer that takes values up to `limit`, with `spare` added to them. It is not in scope yet."""
        room, limit = converted(limit, dtype), converted(limit + 2 * spare, dtype)  # rounding may double each addend
        if limit == converted(WILD, dtype):
            room = limit
        spare = 0 if room == limit else limit - room
        if scope == "global":
            buffer = self.tensor(shape, dtype, limit, spare, self.block)
        else:
            buffer = Buffer(self.name(scope[0].upper()), scope, tuple(shape), dtype, limit, spare)
            allocator, option = ("buffer", f', scope="{_TVM_SCOPES[scope]}"') if self.respells else (scope, "")
            self.emit(f'{buffer.name} = T.alloc_{allocator}({tuple(shape)}, "{dtype}"{option})', scope, str(dtype))
        return buffer

    def source(self, arch, options):
        lines = ["import pytile.language as T", "", *self.header, "", "@T.prim_func", "def main("]
        lines += [*(f"    {parameter}," for parameter in self.parameters), "):", *self.lines, "", "", "ARGUMENTS = {"]
        lines += [f"    {name!r}: {argument!r}," for name, argument in self.arguments.items()]
        return "\n".join([*lines, "}", f"ARCH = {arch!r}", f"OPTIONS = {options!r}", ""])
