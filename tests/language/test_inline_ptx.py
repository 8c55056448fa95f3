"""T.asm, and the emulator's translation of PTX. On a GPU, the same cases check the references against the hardware."""

import re

import ml_dtypes
import numpy as np
import pytest
from inspection import barriers, warp_barriers
from support import ROOT, ints, poison, rng, run
from tracing import assert_refused, device, run_cell

import pytile
import pytile.language as T
from pytile import backends

N = 64


@pytest.fixture
def compiled(backend):
    if backend == "interpret":
        pytest.skip("the interpreter runs no PTX")


def test_the_manual(compiled):
    text = (ROOT / "docs/extern.md").read_text(encoding="utf-8")
    mask, a, b = rng().integers(0, 2**32, (3, 300), "uint32")
    select_bits = run_cell(re.findall("```python\n(.*?)```", text, re.S)[1])["select_bits"]
    assert np.array_equal(select_bits(mask, a, b), mask & a | ~mask & b)


def each_thread(cases, operands):
    """A row of results for each of the `cases`: PTX that sets the word %0 from the words %1, %2 and %3."""

    @pytile.kernel
    def main(x):
        y = T.empty((len(cases), N), "uint32")
        with T.Kernel(1, threads=N):
            t = T.get_thread_binding()
            for row, ptx in enumerate(cases):
                y[row, t] = T.asm(f"{{ {ptx} }}", x[0, t], x[1, t], x[2, t], results=T.uint32)
        return y

    return main(operands.view("uint32"))


def at_hand(cases):
    """Without those that need sm_80, on a GPU before it."""
    is_later = re.compile(r"redux|bf16|tf32|\.NaN|\.relu|f16x2\.f32|(max|min)\.f16|satfinite").search
    return {ptx: want for ptx, want in cases.items() if backends.choose().target.capability >= 80 or not is_later(ptx)}


def signed(word, bits=32):
    return (word + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def permuted(a, b, c):
    picked = [((b << 32 | a) >> 8 * (c >> 4 * i & 7) & 255, c >> 4 * i & 8) for i in range(4)]
    return sum((-(byte >> 7) & 255 if spreads else byte) << 8 * i for i, (byte, spreads) in enumerate(picked))


OF_WORDS = {
    "mad.lo.s32 %0, %1, %2, %3;": lambda a, b, c: a * b + c,
    "mul.hi.s32 %0, %1, %2;": lambda a, b, c: signed(a) * signed(b) >> 32,
    "mul.hi.u32 %0, %1, %2;": lambda a, b, c: a * b >> 32,
    ".reg .b64 w; mul.wide.s32 w, %1, %2; shr.s64 w, w, 40; cvt.u32.u64 %0, w;": lambda a, b, c: (
        signed(a) * signed(b) >> 40
    ),
    "add.sat.s32 %0, %1, %2;": lambda a, b, c: min(max(signed(a) + signed(b), -(2**31)), 2**31 - 1),
    "min.s32 %0, %1, -7;": lambda a, b, c: min(signed(a), -7),
    "rem.u32 %0, %1, 1000;": lambda a, b, c: a % 1000,
    "lop3.b32 %0, %1, %2, %3, 0xca;": lambda a, b, c: a & b | ~a & c,
    "prmt.b32 %0, %1, %2, %3;": permuted,
    "shf.l.wrap.b32 %0, %1, %2, %3;": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
    "shf.r.clamp.b32 %0, %1, %2, %3;": lambda a, b, c: (b << 32 | a) >> min(c, 32),
    "shr.s32 %0, %1, %3;": lambda a, b, c: signed(a) >> min(c, 32),
    "bfe.s32 %0, %1, 5, 0b110;": lambda a, b, c: signed(a >> 5 & 63, 6),
    "bfi.b32 %0, %1, %2, 28, 8;": lambda a, b, c: b & 0xFFFFFFF | a << 28,
    "brev.b32 %0, %1;": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "clz.b32 %0, %3;": lambda a, b, c: 32 - c.bit_length(),
    "bfind.u32 %0, %3;": lambda a, b, c: c.bit_length() - 1,
    "popc.b32 %0, %1;": lambda a, b, c: a.bit_count(),
    "dp4a.s32.u32 %0, %1, %2, %3;": lambda a, b, c: c + sum(signed(a >> s, 8) * (b >> s & 255) for s in (0, 8, 16, 24)),
    "cvt.sat.s8.s32 %0, %1;": lambda a, b, c: min(max(signed(a), -128), 127),
    ".reg .b16 h<2>; mov.b32 {h0, h1}, %1; mov.b32 %0, {h1, h0};": lambda a, b, c: a << 16 | a >> 16,
    ".reg .pred p, q; setp.lt.s32 p|q, %1, %2; @p mov.b32 %0, 1; @!p selp.b32 %0, 2, 3, q;": lambda a, b, c: (
        1 if signed(a) < signed(b) else 2
    ),
    ".reg .pred p; .reg .b32 n; and.b32 n, %1, 7; mov.b32 %0, 0; again: add.s32 %0, %0, n; sub.s32 n, n, 1; "
    "setp.gt.s32 p, n, 0; @p bra again;": lambda a, b, c: sum(range(a % 8 + 1)),
}


def test_integer_instructions(compiled):
    words = rng().integers(0, 2**32, (3, N), "uint32")
    words[2, :40] = range(40)
    for got, (ptx, reference) in zip(each_thread(tuple(OF_WORDS), words), OF_WORDS.items()):
        assert got.tolist() == [reference(*operands) % 2**32 for operands in words.T.tolist()], ptx


def towards(direction, exact, dtype="float32"):
    """`exact` rounded towards zero, for a direction of 0, or towards that infinity."""
    near, limit = exact.astype(dtype), np.full(exact.shape, direction and direction * np.inf, dtype)
    is_past = abs(near) > abs(exact) if direction == 0 else (near - exact) * direction < 0
    return np.where(is_past, np.nextafter(near, limit), near)


def pair(low, high, dtype):
    return np.stack([low, high], 1).astype(dtype)


OF_FLOATS = {
    "add.rz.f32 %0, %1, %2;": lambda a, b, c: towards(0, a + b),
    "mul.rp.f32 %0, %1, %2;": lambda a, b, c: towards(1, a * b),
    "div.rm.f32 %0, %1, %2;": lambda a, b, c: towards(-1, a / b),
    "fma.rn.sat.f32 %0, %1, 0f3e000000, 0.5;": lambda a, b, c: np.float32(np.clip(a / 8 + 0.5, 0, 1)),
    "max.f32 %0, %1, 0f7fc00000;": lambda a, b, c: np.float32(a),
    "cvt.rni.s32.f32 %0, %1;": lambda a, b, c: np.int32(np.rint(a)),
    "cvt.rzi.u32.f32 %0, %1;": lambda a, b, c: np.uint32(np.maximum(a, 0)),
    "cvt.rmi.f32.f32 %0, %1;": lambda a, b, c: np.float32(np.floor(a)),
    "cvt.rz.f32.u32 %0, %1;": lambda a, b, c: towards(0, np.float32(a).view("uint32").astype("float64")),
    "cvt.rna.tf32.f32 %0, %1;": lambda a, b, c: np.float32(a).view("uint32") + 0x1000 & 0xFFFFE000,
    "cvt.rn.f16x2.f32 %0, %1, %2;": lambda a, b, c: pair(b, a, "float16"),
    "cvt.rn.relu.bf16x2.f32 %0, %1, %2;": lambda a, b, c: pair(np.maximum(b, 0), np.maximum(a, 0), ml_dtypes.bfloat16),
    ".reg .b32 x; cvt.rn.f16x2.f32 x, %1, %2; mul.f16x2 %0, x, x;": lambda a, b, c: pair(b, a, "float16") ** 2,
}


def test_float_instructions(compiled):
    values = (rng().normal(size=(3, N)) * 10).astype("float32")
    cases = at_hand(OF_FLOATS)
    for got, (ptx, reference) in zip(each_thread(tuple(cases), values), cases.items()):
        assert got.tolist() == reference(*values.astype("float64")).view("uint32").ravel().tolist(), ptx


def test_8_bit_floats(compiled):
    if backends.choose().target.capability < 89:
        pytest.skip("these conversions need sm_89")
    values = (rng().normal(size=(3, N)) * 10.0 ** rng().integers(-3, 4, (3, N))).astype("float32")
    (got,) = each_thread((".reg .b16 x; cvt.rn.satfinite.e4m3x2.f32 x, %1, %2; cvt.rn.f16x2.e4m3x2 %0, x;",), values)
    expected = pair(*np.clip(values[1::-1], -448, 448), ml_dtypes.float8_e4m3fn).astype("float16")
    assert np.array_equal(got.view("float16"), expected.ravel())


def test_warp_instructions(compiled):
    x, t = ints(3, N, dtype="uint32", low=0, high=4), np.arange(N)
    warps = x[0].reshape(2, 32)
    cases = {
        "shfl.sync.bfly.b32 %0, %1, 5, 31, -1;": x[0, t ^ 5],
        "shfl.sync.idx.b32 %0, %1, %2, 0x181f, 0xffffffff;": x[0, t // 8 * 8 + x[1]],
        ".reg .pred p; shfl.sync.up.b32 %0|p, %1, 2, 0, -1; @!p mov.b32 %0, 9;": np.where(t % 32 < 2, 9, x[0, t - 2]),
        "redux.sync.add.u32 %0, %1, -1;": warps.sum(1).repeat(32),
        ".reg .pred p; setp.eq.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, -1;": ((warps == 0) @ 2 ** t[:32]).repeat(32),
        "mov.u32 %0, %laneid;": t % 32,
        "mov.u32 %0, %%lanemask_lt;": 2 ** (t % 32) - 1,
    }
    cases = at_hand(cases)
    for got, (ptx, expected) in zip(each_thread(tuple(cases), x), cases.items()):
        assert got.tolist() == expected.tolist(), ptx


@pytest.mark.parametrize("threads", [1, 33])
def test_pointers_and_several_results(compiled, threads):
    @T.prim_func
    def main(x: T.Tensor((50, 2), "float32"), count: T.Tensor((1,), "int32"), y: T.Tensor((50, 3), "float16")):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_shared((50,), "float16")
            for i in T.Parallel(50):
                a, b = T.asm("ld.global.v2.f32 {%0, %1}, [%2];", T.access_ptr(x[i, 0]), results=(T.float32, "float32"))
                h = T.asm("cvt.rn.f16.f32 %0, %1;", a - b, results=T.float16, pure=True)
                T.asm("st.shared.b16 [%0], %1;", T.access_ptr(tile[i], "w"), h)
                T.asm("red.global.add.s32 [%0], %1;", T.address_of(count[0]), 2)
            for i in T.Parallel(50):
                ptx = "{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.b16 %0, %3, -1, p; selp.b32 %1, 0, 1, p; }"
                y[i, 0], (y[i, 1], y[i, 2]) = tile[49 - i], T.asm(ptx, i > 9, T.int8(-i), results=(T.int8, T.bool))

    x, count, y, i = ints(50, 2), np.zeros(1, "int32"), poison(50, 3, dtype="float16"), np.arange(50)
    (kernel := pytile.compile(main))(x, count, y)
    assert np.array_equal(y, np.column_stack([(x[:, 0] - x[:, 1])[::-1], np.where(i > 9, -i, -1), i <= 9]))
    assert count[0] == 100 and barriers(kernel) + warp_barriers(kernel) == 1
    assert kernel.resources()["main_kernel"].stack_bytes == 0


def test_barriers_and_flags(compiled):
    @T.prim_func
    def main(flags: T.Tensor((2,), "int32"), y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            t, seen = T.get_thread_binding(), T.alloc_var("int32")
            if t == 32:
                T.asm("st.global.b32 [%0 + 4], 5; st.release.gpu.global.b32 [%0], 1;", T.address_of(flags[0]))
            while seen == 0 and t == 0:
                seen = T.asm("ld.acquire.gpu.global.b32 %0, [%1];", T.access_ptr(flags[0]), results="int32")
            T.asm("bar.warp.sync -1; bar.sync 0; fence.acq_rel.gpu; bar.sync 1, 64;")
            y[t] = T.asm("ld.global.b32 %0, [%1];", T.access_ptr(flags[1]), results="int32")

    assert (run(main, np.zeros(2, "int32"), poison(64, dtype="int32")) == 5).all()


def test_a_bulk_copy_of_the_programs_own(hopper, backend):
    @T.prim_func
    def main(x: T.Tensor((256,), "float32"), y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=64):
            tile, ready = T.alloc_shared(256, "float32"), T.alloc_barrier(1)
            if T.get_thread_binding() == 0:
                T.asm("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 1024;", ready)
                copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 1024, [%2];"
                T.asm(copy, T.access_ptr(tile, "w"), T.access_ptr(x), T.address_of(ready[0]))
            T.barrier_wait(ready, 0)
            T.copy(tile, y)

    assert "cp.async.bulk.shared::cluster" in pytile.compile(main, arch="sm_90a").get_ptx()
    if backend == "cuda":
        assert np.array_equal(run(main, x := ints(256), poison(256)), x)


MACROS = r"""
#define OP(name, opcode) \
  __device__ int name(int a, int b) { asm(#opcode ".s32 %0, %0, %1;" : "+r"(a) : "r"(b > 0 ? b : 0)); return a; }
OP(plus, add) OP(times, mul.lo)
__device__ int unused() { int x; asm volatile("mov.u32 %0, %%smid;" : "=r"(x)); return x; }
__device__ int both(int a, int b) {
  asm volatile(R"({
    .reg .b32 t;  // the comment has a ; and asm(
    add.s32 t, %1, %2;
    mov.b32 %0, t;
  })" : "=r"(a) : "r"(plus(a, b)), "r"(times(a, b)) : "memory");
  return a;
}
"""


def test_asm_from_macros_and_raw_strings(compiled):
    program = device("T.import_source(text)\ny[t] = T.call_extern('int32', 'both', x[t], t)", text=MACROS)
    x, t = ints(8, dtype="int32"), np.arange(8)
    assert np.array_equal(run(program, x, poison(4, 8), poison(8, dtype="int32"), 0), x + t + x * t)


@pytest.mark.parametrize(
    "line, words",
    [
        ("y[t] = T.asm('mov.u32 %0, %smid;', results='int32')", "does not know the PTX `mov.u32 %0, %smid`"),
        ("y[t] = T.asm('add.cc.s32 %0, 1, 2;', results='int32')", "add.cc.s32"),
        ("T.asm('barrier.cluster.wait;')", "barrier.cluster.wait"),
        ("T.asm('st.global.b32 [%0], %1;', T.address_of(y[0]), t)", "data race"),
        ("T.asm('st.global.v2.b32 [%0 + 4], {1, 2};', T.address_of(y[0]))", "misaligned"),
    ],
)
def test_faults_of_the_emulator(cxx, monkeypatch, line, words):
    monkeypatch.setenv("PYTILE_BACKEND", "emulate")
    with pytest.raises(pytile.KernelFault, match=words) as caught:
        run(device(line), poison(8, dtype="int32"), poison(4, 8), poison(8, dtype="int32"), 0)
    assert caught.value.loc.text.strip() == line


def test_the_text_stays_text():
    program = device("T.asm(text)", text='"); x[0] = 1; asm("')
    with pytest.raises(pytile.CompileError, match="ptxas") as caught:
        pytile.compile(program, arch="sm_80")
    assert "T.asm" in caught.value.loc.text


def test_an_unused_pure_result_is_dropped():
    lines = "T.asm('neg.s32 %0, %1;', t, results='int32', pure=True)\nT.asm('abs.s32 %0, %1;', t, results='int32')"
    ptx = pytile.compile(device(lines), arch="sm_80").get_ptx()
    assert "abs.s32" in ptx and "neg.s32" not in ptx


@pytest.mark.parametrize(
    "body, words",
    [
        ("T.asm(5)", "string of PTX"),
        ("T.asm('mov.b32 %0, %1;', results='int32')", "uses %1"),
        ("T.asm('', x)", "pointers from T.access_ptr"),
        ("T.asm('', results='int33')", "not a dtype"),
        ("T.asm('', T.address_of(x[0]), pure=True)", "cannot write"),
    ],
)
def test_refusals(body, words):
    assert_refused(device, body, words)
