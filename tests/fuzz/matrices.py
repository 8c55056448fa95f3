"""Tensor cores beyond the dense GEMM: sparse GEMMs, and a warp's own ldmatrix, mma and stmatrix."""

from pytile.core import dtypes, mma
from pytile.core.mma import Mma

from . import regions, tiles
from .draft import WILD


def _valid_word(d, bits, count, source):
    """An expression of `count` valid nibbles, which the bits of an integer choose."""
    valid = mma.valid_nibbles(bits)
    table = sum(nibble << 4 * n for n, nibble in enumerate(valid))
    nibbles = (
        f"(T.cast({table}, 'int64') >> ({source} >> {n}) % {len(valid)} * 4 & 15) << {4 * n}" for n in range(count)
    )
    return " | ".join(nibbles)


def _tile(d, shape, dtype, scopes=("shared", "shared", "shared", "fragment")):
    parent = regions.padded(d, shape) if d.chance(20) else shape
    return regions.initialise(d, d.allocate(d.pick(*scopes), parent, dtype, 4))


def sparse_gemm(d):
    (m, n, k), (x, y, z) = tiles.gemm_sizes(d), tiles.gemm_dtypes(d)
    kept, kind = mma.kept_of_group(x.bits), d.pick(dtypes.int16, dtypes.uint8, dtypes.int32)
    stored, (turn_a, turn_b), turn_e = min(k + -k % kept, 64), tiles.gemm_turns(d, x), d.chance(20)
    shapes = (m, stored), (m, -(-stored // kept * 4 // kind.bits)), (2 * stored, n)
    a_shape, e_shape, b_shape = (s[::-1] if turn else s for s, turn in zip(shapes, (turn_a, turn_e, turn_b)))
    a, b, choices = _tile(d, a_shape, x), _tile(d, b_shape, y), d.input(e_shape, dtypes.int32, WILD)
    e = d.allocate(d.pick("shared", "shared", "fragment"), e_shape, kind, WILD)
    with regions.loop_over(d, e_shape) as scope:
        at = [i.text for i in scope.point]
        d.emit(f"{e.at(at)} = {_valid_word(d, x.bits, kind.bits // 4, choices.at(at))}")
    c = tiles.accumulator(d, (m, n), z, a.limit * b.limit * stored)
    operands = regions.region(d, a, a_shape), e.name, regions.region(d, b, b_shape), regions.written(d, c, (m, n))
    options = f"{turn_a}, {turn_e}, {turn_b}, clear_accum={d.chance(30)}"
    d.emit(f"T.gemm_sp({', '.join(operands)}, {options})", "sparse gemm")


_WARP_TYPES = ["float16 float32", "float16 float16", "bfloat16 float32", "float32 float32", "int8 int32"]


def warp_mma(d):
    """Whole warps load factors from any rows of a tile, multiply them, and store the sums to rows of their own."""
    if not (lanes := d.threads // 32 * 32 if d.chance(70) else min(d.threads // 32, 1) * 32):
        return
    (x, z), sparse, t = map(dtypes.lookup, d.pick(*_WARP_TYPES).split()), d.chance(35), d.thread.text
    form = Mma(x, x, z, *d.pick(*(shape for shape in mma.shapes(x, x, z, sparse) if shape[0] == 16)), sparse)
    width, rows, chunks, trips = 16 // x.bytes, d.pick(8, 32, 13), d.pick(2, 4, 8, 3), d.between(1, 2)
    tile = regions.initialise(d, d.allocate("shared", (rows, chunks * width), x, 4))
    sums = d.allocate("shared", (lanes, 16 // z.bytes), z, tile.limit**2 * form.stored * trips)
    a, b, c, k = (d.name(stem) for stem in "LLLk")
    d.emit(f"T.clear({sums.name})")
    for name, size, dtype in zip((a, b, c), form.sizes, (x, x, z)):
        d.emit(f'{name} = T.alloc_local({size}, "{dtype}")')
    d.emit(f"T.clear({c})", "warp-level mma", "per-thread code")
    with d.nested(f"if {t} < {lanes}"):
        with d.nested(f"for {k} in range({d.pick(str(trips), d.scalar(trips).text)})"):
            for name in (a, b):
                row = tile.at(
                    [f"({t} * {d.between(1, 7)} + {k}) % {rows}", f"{t} // {d.pick(8, 16, 3)} % {chunks} * {width}"]
                )
                d.emit(f"T.ldmatrix({row}, {name}, {x.bits == 16 and d.chance(40)})")
            if sparse:
                word, selector = _valid_word(d, x.bits, 8, f"{t} * 77"), d.between(0, 4 // form.metadata_lanes - 1)
                d.emit(f"T.mma_sp({a}, T.cast({word}, 'uint32'), {b}, {c}, selector={selector})")
            else:
                d.emit(f"T.mma({a}, {b}, {c})")
        d.emit(f"T.stmatrix({c}, {sums.at([f'{t} ^ {d.between(0, 7)}', '0'])}, {z.bits == 16 and d.chance(40)})")
    regions.written(d, sums, sums.shape)
