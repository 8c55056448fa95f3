"""GEMM on tensor cores with mma.sync: the layouts that it demands, and each warp's code.

    Gemm(a, b, c)   ->   for step in unrolled(K / 16):
                             load this warp's 16 x 16 pieces of a, and 16 x 8 pieces of b
                             for each pair: mma(c[...], a_piece, b_piece)

An instruction multiplies 16 rows by 8 columns over 32 bytes of K. Lane 4g + t holds row (or
column) g, and the t-th word of each 16 bytes of K. The warps take the instruction tiles of each
axis in turn. Tiles beyond the edge reread the last row, and land in the accumulator's padding.
mma.sp takes twice as much of b in a step, and a word of metadata. For float64, a "word" is one element.
Where the GPU has only smaller instructions, as sm_75 has, two or four of them make up one, on the same registers.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from pytile import ir
from pytile.core import dtypes
from pytile.core.layout import Digit, Layout
from pytile.core.mma import Mma, per_register
from pytile.core.primitives import Trait
from pytile.errors import CompileError
from pytile.ir import Body, Buffer, Expr, Region, Stmt, Var
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis.address import dense_offset
from pytile.lower.analysis.uniformity import outermost_divergent
from pytile.lower.context import Context
from pytile.lower.instructions import sparse
from pytile.lower.passes import lowering_pass
from pytile.target import WARP

Grid = tuple[int, int]  # warps down the rows, and along the columns
_TILE = (16, 8)
_UNROLLED_STEPS = 8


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


def _chunks(gemm: ir.Gemm, side: int) -> int:
    """How many words along K a lane holds of an operand's row, in one step."""
    return 4 if side and gemm.metadata else 2


def operand_layout(gemm: ir.Gemm, side: int, grid: Grid) -> Layout:
    """The layout of operand a (side 0) or b (side 1) in registers. For 16-bit a, it is an accumulator's."""
    region, k_axis = (gemm.a, gemm.b)[side], 1 - side
    shape, word, chunks = _extents(region), per_register(region.buffer.dtype.bits), _chunks(gemm, side)
    warps = [Digit(grid[axis], side, _TILE[side]) if axis == side else Digit(grid[axis], None) for axis in (0, 1)]
    slots = [
        Digit(word, k_axis, 1),
        Digit(_TILE[side] // 8, side, 8),
        Digit(chunks * -(-shape[k_axis] // (4 * chunks * word)), k_axis, 4 * word),
        Digit(_tiles_per_warp(_extents(gemm.c), grid)[side], side, _TILE[side] * grid[side]),
    ]
    return Layout.of(shape, [Digit(4, k_axis, word), Digit(8, side, 1), *warps], slots)


@lowering_pass(requires="own_elements", analyses="uniformity", provides="mmas", on=(ir.Gemm, ir.Call), per_role=True)
def expand_mmas(body: Body, ctx: Context) -> Body:
    _check_calls(body, ctx)

    def expand(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.Gemm) and stmt.plan and stmt.plan.instruction == "mma":
            return _expand(stmt, stmt.plan.grid, ctx)
        return (replace(stmt, kind="unrolled"),) if isinstance(stmt, ir.For) and _is_few_steps(stmt) else None

    return visit.rewrite(body, expand)


def _is_few_steps(loop: ir.For) -> bool:
    """Whether this is a short loop of the program's own MMAs. Unrolled, its loads can run ahead of them."""
    start, stop, step = map(ir.static, (loop.start, loop.stop, loop.step))
    if loop.kind != "serial" or start is None or stop is None or not step or (stop - start) // step > _UNROLLED_STEPS:
        return False
    inner = (stmt for stmt in visit.walk(loop.body) if isinstance(stmt, (ir.For, ir.Loop, ir.Parallel, ir.Gemm)))
    is_straight = all(isinstance(stmt, ir.For) and stmt.kind in ("unrolled", "vector") for stmt in inner)
    return is_straight and bool(visit.calls(loop.body, Trait.MMA))


def _check_calls(body: Body, ctx: Context) -> None:
    """Refuse the program's own matrix instructions where this GPU, or this block, cannot run them."""
    for call in visit.calls(body, Trait.MMA_TEMPLATE):
        form = Mma._make(call.template)
        if ctx.target.capability < form.least_capability:
            needs = f"{form.shape} on {form.a} needs sm_{form.least_capability}, and this is {ctx.target.arch}"
            raise CompileError(f"the instruction {needs}; T.gemm multiplies any dtypes on any GPU", call.loc)
    if ctx.user_threads % WARP and (calls := visit.calls(body, Trait.MMA) + visit.calls(body, Trait.MATRIX_ACCESS)):
        chosen = set(visit.walk(outermost_divergent(body, ctx)))
        if everyones := [call for call in calls if call not in chosen]:
            raise CompileError(
                f"this needs all {WARP} lanes of a warp, and the last of {ctx.user_threads} threads' warps has fewer; "
                f"give the block a multiple of {WARP} threads, or keep that warp out with a branch",
                everyones[0].loc,
            )


@dataclass
class _Operand:
    """One side of a GEMM, seen as (outer, K): the rows of a, or the columns of b."""

    ctx: Context
    region: Region
    side: int
    warp: Expr
    warps: int
    chunks: int

    def __post_init__(self) -> None:
        self.dtype = self.region.buffer.dtype
        self.word = per_register(self.dtype.bits)  # elements in a word
        self.word_type = dtypes.float64 if self.dtype is dtypes.float64 else dtypes.uint32
        self.halves = _TILE[self.side] // 8  # of a tile along the outer axis
        self.words = self.chunks * self.halves  # in a tile
        self.outer, self.depth = (_extents(self.region)[axis] for axis in (self.side, 1 - self.side))
        self.lane = self.ctx.thread % WARP
        self.transposed = self.ldmatrix_mode()

    def indices(self, outer: Expr, k: Expr) -> tuple[Expr, ...]:
        return self.region.at((k, outer) if self.side else (outer, k))

    def ldmatrix_mode(self) -> bool | None:
        """Whether ldmatrix must transpose; None if it cannot read this operand."""
        if self.region.buffer.scope != "shared" or self.word_type is not dtypes.uint32:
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
        return outer, (step * self.chunks + number // self.halves % self.chunks) * (4 * self.word)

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
        buffer, word = self.region.buffer, Var("word", self.word_type)
        if buffer.scope == "fragment":
            steps = -(-self.depth // (4 * self.chunks * self.word))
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
        if self.word_type is dtypes.uint32:
            yield ir.Call("pack_word", (source,), word)
        else:
            yield ir.Let(word, ir.Load(source.buffer, source.indices))
        yield ir.Store(to, (at,), word)


def _multiply(gemm: ir.Gemm, c: ir.Address, a: ir.Address, b: ir.Address, metadata: Expr, ctx: Context) -> Body:
    """One step of a 16 x 8 tile."""
    if gemm.metadata:
        return (ir.Call("mma_sync", (c, a, b, metadata), template=tuple(sparse.instruction(gemm))),)
    whole, piece = _forms(gemm, ctx)
    if piece == whole and not gemm.packed and c.dtype is not dtypes.float64:
        return (ir.Call("mma", (c, a, b), template=(whole.a, whole.b)),)

    def part(k: int, half: int) -> Stmt:
        offsets = zip((c, a, b), (2 * half, 2 * k + half, k), strict=True)
        operands = tuple(ir.Address(at.buffer, (at.indices[0] + offset,), at.mode) for at, offset in offsets)
        return ir.Call("mma_sync", operands, template=tuple(piece))

    return tuple(part(k, half) for k in range(whole.k // piece.k) for half in range(whole.m // piece.m))


def _forms(gemm: ir.Gemm, ctx: Context) -> tuple[Mma, Mma]:
    """A step of a dense GEMM, and the largest piece of it for which the target has an instruction."""
    a, b = gemm.packed or (gemm.a.buffer.dtype, gemm.b.buffer.dtype)
    whole = Mma(a, b, gemm.c.buffer.dtype, _TILE[0], 8 * per_register(a.bits))
    pieces = whole, whole._replace(k=whole.k // 2), whole._replace(m=8, k=whole.k // 2)
    return whole, next(each for each in pieces if each.least_capability <= ctx.target.capability)


def _expand(gemm: ir.Gemm, grid: Grid, ctx: Context) -> Iterable[Stmt]:
    c, loc = gemm.c.buffer, gemm.loc
    registers, warp = ctx.flat(c), ctx.thread // WARP
    rows, columns = _tiles_per_warp(c.extents, grid)
    a = _Operand(ctx, gemm.a, 0, warp % grid[0], grid[0], _chunks(gemm, 0))
    b = _Operand(ctx, gemm.b, 1, warp // grid[0], grid[1], _chunks(gemm, 1))
    name = f"mma.sp {sparse.instruction(gemm).shape}" if gemm.metadata else f"mma.sync {_forms(gemm, ctx)[1].shape}"
    ctx.remark("mma", loc, f"{name} on {grid[0]} x {grid[1]} warps, {rows} x {columns} tiles each")
    for operand in (a, b):
        if operand.transposed is None and operand.region.buffer.scope == "shared" and operand.dtype.bits <= 32:
            need = "rows aligned to 16 bytes" + ("" if operand.dtype.bytes == 2 else " that run along K")
            text = f"`{operand.region.buffer.name}` is read element by element: ldmatrix needs {need}"
            ctx.remark("ldmatrix-declined", loc, text, True)

    # An accumulator in local memory gains nothing from unrolling, and NVRTC would take minutes over it.
    tiling: ir.LoopKind = "unrolled" if registers.size <= build.MAX_UNROLLED_SLOTS else "rolled"

    def k_step(step: Expr, is_tail: bool = False) -> Iterator[Stmt]:
        a_words = ir.on_chip("a_words", a.word_type, [4 * rows], "local")
        metadata = ir.on_chip("metadata_words", dtypes.uint32, [rows], "local")

        def load_metadata(row: Expr) -> Body:
            return sparse.load_word(gemm, metadata, row, a.first_of(row), step, a.lane, is_tail)

        def strip(first: Expr, tiles: int) -> Iterator[Stmt]:
            """The MMAs with one or two column tiles, which one ldmatrix brings."""
            b_words = ir.on_chip("b_words", b.word_type, [b.words * tiles], "local")

            def multiply(number: Expr) -> Body:
                row, column = number // tiles, number % tiles
                sums = ir.Address(registers, ((row * columns + first + column) * 4,), "update")
                factors = ir.Address(a_words, (row * 4,)), ir.Address(b_words, (column * b.words,))
                return _multiply(gemm, sums, *factors, ir.Load(metadata, (row,)), ctx)

            yield ir.Allocate(b_words)
            yield from b.load(b_words, ir.ZERO, first, tiles, step, is_tail)
            yield from build.repeat(ctx, "tile", rows * tiles, multiply, tiling)

        yield ir.Allocate(a_words)
        yield from build.repeat(ctx, "row", rows, lambda row: a.load(a_words, row * 4, row, 1, step, is_tail), tiling)
        if gemm.metadata:
            yield from (ir.Allocate(metadata), *build.repeat(ctx, "row", rows, load_metadata, tiling))
            yield from build.repeat(ctx, "column", columns, lambda column: strip(column, 1), tiling)
        else:
            yield from build.repeat(ctx, "pair", columns // 2, lambda pair: strip(pair * 2, 2), tiling)
            yield from strip(ir.const(columns - 1), 1) if columns % 2 else ()

    def clear(slot: Expr) -> Body:
        return (ir.Store(registers, (slot,), ir.const(0, c.dtype)),)

    steps, tail = divmod(a.depth, 8 * a.word)
    indexes_registers = "fragment" in (gemm.a.buffer.scope, gemm.b.buffer.scope)
    kind: ir.LoopKind = tiling if steps <= _UNROLLED_STEPS or indexes_registers else "batched"
    work = (*build.repeat(ctx, "step", steps, k_step, kind), *(k_step(ir.const(steps), True) if tail else ()))
    has_work = ir.all_of(*(ir.less(side.first_of(ir.ZERO), side.outer) for side in (a, b)))
    clearing = build.when(gemm.clear, build.repeat(ctx, "slot", registers.size, clear))
    return (ir.ThreadCode(clearing + build.when(has_work, work), loc=loc),)
