"""Random programs on rows too long for their block, which lowering shares among a cluster wherever it can."""

from pytile.core import dtypes

from .case import Case
from .draft import Draft, Index

_ANY = -dtypes.int32.min  # as a limit


def program(between):
    d = Draft(between)
    d.block, rows = Index("bx", 0, d.between(0, 1)), d.pick(1, 1, 2)
    length = d.pick(8192, 6400, d.between(6200, 9000))
    with d.nested(f"with T.Kernel({d.block.high + 1}, threads={d.pick(32, 32, 20)}) as bx"):
        writer = _Rows(d, rows, length)
        writer.reduce()
        for _ in range(d.between(1, 5)):
            d.pick(writer.reduce, writer.copy, writer.update, writer.update, writer.scalar, writer.nest)()
        d.emit(f"T.copy(tile, {_whole(d.tensor((rows, length), dtypes.int32, _ANY, lead=d.block))})")
        d.emit(f"T.copy(total, {_whole(d.tensor((rows,), dtypes.int32, _ANY, lead=d.block))})")
    return Case(d.source("sm_90a", {}), frozenset(d.features))


def _whole(buffer):
    return buffer.at(f"0:{n}" for n in buffer.shape)


class _Rows:
    """All steps work on two long tiles, the rows' totals, and a tensor of each of those shapes."""

    def __init__(self, d, rows, length):
        self.d, self.rows, self.length = d, rows, length
        self.long, self.short = (
            d.tensor(shape, dtypes.int32, _ANY, lead=d.block) for shape in [(rows, length), (rows,)]
        )
        d.emit(f'tile, total = T.alloc_fragment(({rows}, {length}), "int32"), T.alloc_fragment({rows}, "int32")')
        d.emit(f'other = T.alloc_{d.pick("fragment", "shared")}(({rows}, {length}), "int32")')
        for line in f"T.copy({_whole(self.long)}, tile)", "T.fill(other, 3)", "T.fill(total, 1)":
            d.emit(line)

    def extent(self):
        d = self.d
        return d.pick(self.length, self.length, d.between(1, self.length), d.scalar(d.between(1, self.length)).text)

    def reduce(self):
        d = self.d
        result, op = d.pick("total", "total", _whole(self.short)), d.pick("sum", "max", "absmax", "bitxor")
        d.emit(f"T.reduce_{op}(tile[:, : {self.extent()}], {result}, clear={d.chance(50)})")

    def copy(self):
        d, end = self.d, self.extent()
        places = [f"tile[:, :{end}]", f"other[:, :{end}]", self.long.at([f"0:{self.rows}", f"0:{end}"])]
        places += [f"{_whole(self.long)}[:, ::-1][:, :{end}]"]
        d.emit("T.copy({}, {})".format(*d.shuffled([d.pick(*places[:2]), d.pick(*places)])))

    def update(self):
        d = self.d
        element = self.long.at(["i", d.pick("j", f"{self.length - 1} - j")])
        values = "tile[i, j]", "other[i, j]", element, "total[i]", self.short.at(["i"]), "j"
        with d.nested(f"for i, j in T.Parallel({self.rows}, {self.extent()})"):
            target = d.pick("tile[i, j]", "other[i, j]", element)
            d.emit(f"{target} = {d.pick(*values)} ^ ({d.pick(*values)} >> 1)")
            if d.chance(15):
                d.emit(f"T.atomic_add({d.tensor((3,), dtypes.int32, _ANY).at(['j % 3'])}, {target})")

    def scalar(self):
        d, place = self.d, self.short.at(["0"])
        d.emit(d.pick(f"{place} += total[0]", f"total[0] ^= {place}", f"{place} ^= {self.long.at(['0', '6000'])}"))

    def nest(self):
        d = self.d
        is_loop = d.chance(50)
        with d.nested("for _ in range(2)" if is_loop else f"if {d.pick('total[0]', self.short.at(['0']))} % 2"):
            for _ in range(d.between(1, 2)):
                d.pick(self.copy, self.update, self.scalar, *[self.reduce] * (not is_loop))()
