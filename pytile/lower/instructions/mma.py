"""GEMM on tensor cores with mma.sync: the layouts that it demands, and each warp's code.

    Gemm(a, b, c)   ->   for step in unrolled(K / 16):
                             load this warp's 16 x 16 pieces of a, and 16 x 8 pieces of b
                             for each pair: mma(c[...], a_piece, b_piece)

An instruction multiplies 16 rows by 8 columns over 32 bytes of K. Lane 4g + t holds row (or
column) g, and the t-th word of each 16 bytes of K. The warps take the instruction tiles of each
axis in turn. Tiles beyond the edge reread the last row, and land in the accumulator's padding.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pytile import ir
from pytile.core import dtypes
from pytile.core.layout import Digit, Layout
from pytile.ir import Body, Buffer, Expr, Region, Stmt, Var
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis.address import dense_offset
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.target import WARP

Grid = tuple[int, int]  # warps down the rows, and along the columns
_TILE = (16, 8)


def _extents(region: Region) -> tuple[int, ...]:
    return tuple(ir.static(extent) or 0 for extent in region.shape)


def _tiles_per_warp(shape: Sequence[int], grid: Grid) -> Grid:
    return -(-shape[0] // (_TILE[0] * grid[0])), -(-shape[1] // (_TILE[1] * grid[1]))


def choose_warp_grid(gemm: ir.Gemm, chained: bool, ctx: Context) -> Grid:
    """The grid with the least work per warp; then the policy's, or the one that loads least.

    Where an accumulator may feed another GEMM, whole rows per warp keep it in registers.
    """
    warps = ctx.threads // WARP

    def cost(grid: Grid) -> tuple[int, ...]:
        rows, columns = _tiles_per_warp(_extents(gemm.c), grid)
        policy = "rows" if chained and gemm.policy == "square" else gemm.policy
        return rows * columns, {"rows": grid[1], "columns": grid[0], "square": 2 * rows + columns}[policy], grid[1]

    return min(((n, warps // n) for n in range(1, warps + 1) if warps % n == 0), key=cost)


def accumulator_layout(shape: Sequence[int], grid: Grid) -> Layout:
    rows, columns = _tiles_per_warp(shape, grid)
    threads = [Digit(4, 1, 2), Digit(8, 0, 1), Digit(grid[0], 0, 16), Digit(grid[1], 1, 8)]
    slots = [Digit(2, 1, 1), Digit(2, 0, 8), Digit(columns, 1, 8 * grid[1]), Digit(rows, 0, 16 * grid[0])]
    return Layout.of(shape, threads, slots)


def operand_layout(gemm: ir.Gemm, side: int, grid: Grid) -> Layout:
    """The layout of operand a (side 0) or b (side 1) in registers. For 16-bit a, it is an accumulator's."""
    region, k_axis = (gemm.a, gemm.b)[side], 1 - side
    shape, word = _extents(region), 4 // region.buffer.dtype.bytes
    warps = [Digit(grid[axis], side, _TILE[side]) if axis == side else Digit(grid[axis], None) for axis in (0, 1)]
    slots = [
        Digit(word, k_axis, 1),
        Digit(_TILE[side] // 8, side, 8),
        Digit(2 * -(-shape[k_axis] // (8 * word)), k_axis, 4 * word),
        Digit(_tiles_per_warp(_extents(gemm.c), grid)[side], side, _TILE[side] * grid[side]),
    ]
    return Layout.of(shape, [Digit(4, k_axis, word), Digit(8, side, 1), *warps], slots)


@lowering_pass(requires="own_elements", provides="mmas", on=ir.Gemm, per_role=True)
def expand_mmas(body: Body, ctx: Context) -> Body:
    def expand(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.Gemm) and stmt.plan and stmt.plan.instruction == "mma":
            return _expand(stmt, stmt.plan.grid, ctx)
        return None

    return visit.rewrite(body, expand)


@dataclass
class _Operand:
    """One side of a GEMM, seen as (outer, K): the rows of a, or the columns of b."""

    ctx: Context
    region: Region
    side: int
    warp: Expr
    warps: int

    def __post_init__(self) -> None:
        self.dtype = self.region.buffer.dtype
        self.word = 4 // self.dtype.bytes  # elements in a register
        self.halves = _TILE[self.side] // 8  # of a tile along the outer axis
        self.words = 2 * self.halves  # in a tile
        self.outer, self.depth = (_extents(self.region)[axis] for axis in (self.side, 1 - self.side))
        self.lane = self.ctx.thread % WARP
        self.transposed = self.ldmatrix_mode()

    def indices(self, outer: Expr, k: Expr) -> tuple[Expr, ...]:
        return self.region.at((k, outer) if self.side else (outer, k))

    def ldmatrix_mode(self) -> bool | None:
        """Whether ldmatrix must transpose; None if it cannot read this operand."""
        if self.region.buffer.scope != "shared":
            return None
        outer, k = Var("outer"), Var("k")
        form = self.ctx.facts.linear(dense_offset(self.region.buffer, self.indices(outer, k), self.ctx))
        for along, possible in ((k, True), (outer, self.dtype.bytes == 2 and self.outer % 8 == 0)):
            if possible and form.terms.get(along) == 1 and form.without(along).content % (4 * self.word) == 0:
                return along is outer
        return None

    def first_of(self, tile: Expr) -> Expr:
        return (tile * self.warps + self.warp) * _TILE[self.side]

    def load(self, to: Buffer, at: Expr, tile: Expr, tiles: int, step: Expr, is_tail: bool) -> Body:
        """Put the words of some tiles, four at most, into `to` from word `at` on."""
        count = tiles * self.words
        if self.transposed is None or is_tail:
            return build.repeat(self.ctx, "word", count, lambda n: self.gather(to, at + n, tile, n, step))
        return self.ldmatrix(to, at, tile, count, step)

    def corner(self, tile: Expr, number: Expr, step: Expr) -> tuple[Expr, Expr]:
        """Where the 8 rows by 16 bytes of word `number`, counted from `tile`, begin."""
        outer = self.first_of(tile + number // self.words) + number % self.halves * 8
        return outer, (step * 2 + number // self.halves % 2) * (4 * self.word)

    def ldmatrix(self, to: Buffer, at: Expr, tile: Expr, count: int, step: Expr) -> Body:
        (outer, k), row = self.corner(tile, self.lane // 8 % count, step), self.lane % 8
        if self.transposed:
            indices = self.indices(ir.index_op("min", outer, self.outer - 8), k + row)
        else:
            indices = self.indices(ir.index_op("min", outer + row, self.outer - 1), k)
        pointers = ir.Address(to, (at,), "write"), ir.Address(self.region.buffer, indices)
        return (ir.Call("ldmatrix", pointers, template=(count, bool(self.transposed))),)

    def gather(self, to: Buffer, at: Expr, tile: Expr, number: Expr, step: Expr) -> Iterator[Stmt]:
        """One word, from a fragment's registers or element by element."""
        buffer, word = self.region.buffer, Var("word", dtypes.uint32)
        if buffer.scope == "fragment":
            steps = -(-self.depth // (8 * self.word))
            slot = (((tile + number // self.words) * steps + step) * self.words + number % self.words) * self.word
            source = ir.Address(self.ctx.flat(buffer), (slot,))
        else:
            outer, k = self.corner(tile, number, step)
            outer, k = ir.index_op("min", outer + self.lane // 4, self.outer - 1), k + self.lane % 4 * self.word
            parts = ir.on_chip("parts", self.dtype, [self.word], "local")

            def fetch(n: Expr) -> Body:
                element = ir.Load(buffer, self.indices(outer, k + n))
                return (
                    ir.Store(
                        parts, (n,), ir.op("select", ir.less(k + n, self.depth), element, ir.const(0, self.dtype))
                    ),
                )

            yield ir.Allocate(parts)
            yield from build.repeat(self.ctx, "part", self.word, fetch)
            source = ir.Address(parts, (ir.ZERO,))
        yield ir.Call("pack_word", (source,), word)
        yield ir.Store(to, (at,), word)


def _expand(gemm: ir.Gemm, grid: Grid, ctx: Context) -> Iterable[Stmt]:
    c, loc = gemm.c.buffer, gemm.loc
    registers, warp = ctx.flat(c), ctx.thread // WARP
    rows, columns = _tiles_per_warp(c.extents, grid)
    a, b = _Operand(ctx, gemm.a, 0, warp % grid[0], grid[0]), _Operand(ctx, gemm.b, 1, warp // grid[0], grid[1])
    ctx.remark("mma", loc, f"mma.sync m16n8k{8 * a.word} on {grid[0]} x {grid[1]} warps, {rows} x {columns} tiles each")
    for operand in (a, b):
        if operand.transposed is None and operand.region.buffer.scope == "shared":
            need = "rows aligned to 16 bytes" + ("" if operand.dtype.bytes == 2 else " that run along K")
            text = f"`{operand.region.buffer.name}` is read element by element: ldmatrix needs {need}"
            ctx.remark("ldmatrix-declined", loc, text, True)

    # An accumulator in local memory gains nothing from unrolling, and NVRTC would take minutes over it.
    tiling: ir.LoopKind = "unrolled" if registers.size <= build.MAX_UNROLLED_SLOTS else "rolled"

    def k_step(step: Expr, is_tail: bool = False) -> Iterator[Stmt]:
        a_words = ir.on_chip("a_words", dtypes.uint32, [4 * rows], "local")

        def strip(first: Expr, tiles: int) -> Iterator[Stmt]:
            """The MMAs with one or two column tiles, which one ldmatrix brings."""
            b_words = ir.on_chip("b_words", dtypes.uint32, [2 * tiles], "local")

            def multiply(number: Expr) -> Body:
                row, column = number // tiles, number % tiles
                sums = ir.Address(registers, ((row * columns + first + column) * 4,), "update")
                factors = ir.Address(a_words, (row * 4,)), ir.Address(b_words, (column * 2,))
                return (ir.Call("mma", (sums, *factors), template=(a.dtype, b.dtype)),)

            yield ir.Allocate(b_words)
            yield from b.load(b_words, ir.ZERO, first, tiles, step, is_tail)
            yield from build.repeat(ctx, "tile", rows * tiles, multiply, tiling)

        yield ir.Allocate(a_words)
        yield from build.repeat(ctx, "row", rows, lambda row: a.load(a_words, row * 4, row, 1, step, is_tail), tiling)
        yield from build.repeat(ctx, "pair", columns // 2, lambda pair: strip(pair * 2, 2), tiling)
        yield from strip(ir.const(columns - 1), 1) if columns % 2 else ()

    def clear(slot: Expr) -> Body:
        return (ir.Store(registers, (slot,), ir.const(0, c.dtype)),)

    steps, tail = divmod(a.depth, 8 * a.word)
    indexes_registers = "fragment" in (gemm.a.buffer.scope, gemm.b.buffer.scope)
    kind: ir.LoopKind = tiling if steps <= 8 or indexes_registers else "batched"
    work = (*build.repeat(ctx, "step", steps, k_step, kind), *(k_step(ir.const(steps), True) if tail else ()))
    has_work = ir.all_of(*(ir.less(side.first_of(ir.ZERO), side.outer) for side in (a, b)))
    clearing = build.when(gemm.clear, build.repeat(ctx, "slot", registers.size, clear))
    return (ir.ThreadCode(clearing + build.when(has_work, work), loc=loc),)
