"""The emulator on hand-written CUDA: what it accepts, what it catches, and that the process survives."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import support
from emulation import aligned, emulate, needs_compiler

from pytile.cpu import toolchain
from pytile.errors import BackendError, KernelFault

pytestmark = needs_compiler


def zeros(count=256, dtype=np.int32):
    return aligned(np.zeros(count, dtype))


def counting(count=256, dtype=np.int32):
    return aligned(np.arange(count).astype(dtype))


# What the message says, the lines that it names (in either order), and the kernel.
FAULTS = {
    "read after write": (
        "data race",
        {2, 3},
        "tile[tid] = 0; pt::sync();\ntile[tid] = 1;\ny[bx * 64 + tid] = tile[tid ^ 1];",
    ),
    "write after read": (
        "data race",
        {2, 3},
        "tile[tid] = 0; pt::sync();\ny[bx * 64 + tid] = tile[0];\nif (tid == 9) tile[0] = 1;",
    ),
    "different values": ("data race.*byte 8 of the shared tile", {1}, "tile[2] = tid;"),
    "unguarded increment": ("data race.*global tensor 'y'", {1}, "y[bx] = y[bx] + 1;"),
    "a shuffle is no barrier": (
        "data race",
        {1, 3},
        "tile[tid] = 1;\npt::shuffle<int>(~0u, 0, 0, 32);\ny[bx * 64 + tid] = tile[tid ^ 1];",
    ),
    "between blocks": ("data race.*block 1.*block 0.*release", {1}, "y[tid] = bx;"),
    "atomic and plain": ("data race", {1, 2}, "pt::atomic_add<pt::relaxed, int>(y + bx, 1);\nconst int seen = y[bx];"),
    "relaxed flag": (
        "data race",
        {1, 2},
        """if (bx == 0 && tid == 0) { y[1] = 7; pt::atomic_store<pt::relaxed, int>(y + 0, 1); }
        if (bx == 1 && tid == 0) { while (!pt::atomic_load<pt::acquire, int>(y + 0)); y[2] = y[1]; }""",
    ),
    "write after the release": (
        "data race",
        {1, 2},
        """if (bx == 0 && tid == 0) { pt::atomic_store<pt::release, int>(y + 0, 1); y[1] = 7; }
        if (bx == 1 && tid == 0) { while (!pt::atomic_load<pt::acquire, int>(y + 0)); y[2] = y[1]; }""",
    ),
    "release without a barrier": (
        "data race",
        {1, 2},
        """if (bx == 0) { y[1 + tid] = 7; if (tid == 0) pt::atomic_store<pt::release, int>(y + 0, 1); }
        if (bx == 1 && tid == 0) { while (!pt::atomic_load<pt::acquire, int>(y + 0)); y[99] = y[2]; }""",
    ),
    "plain spin": (
        "data race",
        {2, 3},
        "tile[tid] = 0; pt::sync();\nif (tid) while (!tile[0]);\nif (!tid) tile[0] = 1;",
    ),
    "one byte of a reused tile": (
        "data race",
        {2, 3},
        """pt::regs<int, 4> r = {}; const auto bytes = pt::shared<pt::u8>(0, 1024);
        if (tid == 0) pt::store<4>(tile + 0, r + 0);
        if (tid == 1) bytes[15] = 1;""",
    ),
    "uninitialised shared": ("uninitialised read", {1}, "y[bx * 64 + tid] = tile[tid];"),
    "left by another block": (
        "uninitialised read.*block 1",
        {2},
        "if (bx == 0) tile[tid] = 1;\ny[bx * 64 + tid] = tile[tid];",
    ),
    "left by a dead tile": (
        "uninitialised read",
        {2},
        "tile[tid] = 1; pt::sync(); const auto next = pt::shared<int>(0, 256);\ny[bx * 64 + tid] = next[tid];",
    ),
    "left by the last iteration": (
        "uninitialised read",
        {2},
        """for (int i = 0; i < 2; ++i) { const auto t = pt::shared<int>(1024, 64); if (i == 0) t[tid] = 1;
        y[bx * 64 + tid] = t[tid]; }""",
    ),
    "uninitialised register": (
        "uninitialised read.*element 1",
        {2},
        "pt::regs<int, 4> r; r[0] = 0;\npt::store<4>(tile + tid * 4, r + 0);",
    ),
    "uninitialised global": ("uninitialised read.*'fresh'", {1}, "y[bx * 64 + tid] = fresh[tid];"),
    "past a tile": ("out-of-range.*byte 1024", {1}, "tile[tid + 193] = 1;"),
    "past the registers": ("out-of-range.*element 4", {2}, "pt::regs<int, 4> r = {};\nr[tid % 5] = 1;"),
    "before a tensor": ("out-of-range.*byte -4 of global tensor 'cx'", {1}, "tile[tid] = cx[tid - 1];"),
    "wild pointer": ("out-of-range", {1}, "y[1ll << 45] = 1;"),
    "inside a header": ("out-of-range", {2}, "pt::regs<int, 4> r = {};\npt::store_first<4>(tile + 254, r + 0, 3);"),
    "past shared memory": ("out-of-range.*8192", {1}, "pt::shared<int>(8000, 64);"),
    "misaligned": ("misaligned.*16", {2}, "pt::regs<int, 4> r;\npt::load<4>(r + 0, cx + 2);"),
    "barrier that some skip": ("divergent barrier.*5 of 64", {1}, "if (tid < 5) pt::sync();"),
    "two barriers on a line": ("divergent barrier", {1}, "if (tid < 5) pt::sync(); else pt::sync();"),
    "shuffle that some skip": ("divergent warp", {1, 2}, "if (tid < 5) pt::shuffle<int>(~0u, 1, 0, 32);\npt::sync();"),
    "outside its own mask": ("lane mask", {1}, "pt::ballot(1u, true);"),
    "mma in half a warp": (
        "needs all 32 lanes",
        {2},
        "pt::regs<unsigned, 4> a = {}; pt::regs<float, 4> c = {};\n"
        "if (tid < 16) pt::mma<float, float>(c + 0, a + 0, a + 0);",
    ),
    "endless spin": (
        "deadlock.*byte 12 of global tensor 'y'",
        {1},
        "while (!pt::atomic_load<pt::acquire, int>(y + 3));",
    ),
    "spin with barriers": (
        "deadlock",
        {1},
        """do { pt::sync(); if (!tid) tile[0] = pt::atomic_load<pt::acquire, int>(y + cx[0]) + cx[0] * cx[1];
        pt::sync(); } while (!tile[0]);""",
    ),
    "assertion": ("100% wrong.*thread 7 of block 1", {1}, 'if (tid == 7 && bx) pt::fail("100% wrong");'),
    "copy read in flight": (
        "asynchronous copy by thread",
        {1, 2},
        "pt::cp_async<4>(tile + tid * 4, cx + tid * 4); pt::cp_async_commit(); pt::sync();\n"
        "y[bx * 64 + tid] = tile[tid];",
    ),
    "copy that the wait leaves": (
        "asynchronous copy by thread",
        {1, 2},
        "pt::cp_async<1>(tile + tid, cx + tid); pt::cp_async_commit(); pt::cp_async_wait<1>();\n"
        "y[bx * 64 + tid] = tile[tid];",
    ),
    "copy never committed": (
        "asynchronous copy by thread",
        {1, 2},
        "pt::cp_async<1>(tile + tid, cx + tid); pt::cp_async_wait<0>();\ny[bx * 64 + tid] = tile[tid];",
    ),
    "barrier before the wait": (
        "data race",
        {1, 2},
        """pt::cp_async<1>(tile + tid, cx + tid); pt::cp_async_commit(); pt::sync(); pt::cp_async_wait<0>();
        y[bx * 64 + tid] = tile[tid ^ 1];""",
    ),
    "exit with a copy in flight": ("in flight", {1}, "pt::cp_async<1>(tile + tid, cx + tid); pt::cp_async_commit();"),
    "copy of too much": ("out-of-range", {1}, "pt::cp_async<4>(tile + tid * 4, cx + 0, 5);"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faults_are_caught_at_their_lines(name, monkeypatch):
    message, lines, body = FAULTS[name]
    for seed in range(1 if "deadlock" in message else 3):
        monkeypatch.setenv("PYTILE_EMULATE_SEED", str(seed))
        with pytest.raises(KernelFault, match=message) as caught:
            emulate(body, blocks=2, uninitialised={"fresh"}, cx=counting(), y=zeros(), fresh=zeros())
        assert caught.value.loc.file == "user.py" and caught.value.loc.line in lines
        assert "uninitialised" in caught.value.message or all(f"line {line}" in str(caught.value) for line in lines)


def test_aliased_tensors_race():
    x = counting()
    with pytest.raises(KernelFault, match=r"data race.*'cx' or 'y'"):
        emulate("y[tid] = cx[tid];", cx=x[:100], y=x[1:])


@pytest.mark.parametrize("threads", [1, 33, 1024])
def test_barriers_order_a_block(threads):
    y = zeros(3 * threads)
    body = f"""const auto t = pt::shared<int>(1024, {threads}); t[tid] = tid + bx * n; pt::sync();
    y[bx * {threads} + tid] = t[{threads - 1} - tid];"""
    emulate(body, threads, blocks=3, y=y, n=np.int64(5000))
    assert y.tolist() == [thread + 5000 * block for block in range(3) for thread in reversed(range(threads))]


def test_threads_that_agree_do_not_race():
    y = zeros()
    emulate("tile[0] = 5; y[255] = 6; pt::ballot(~0u, true); y[bx * 64 + tid] = tile[0] + y[255];", blocks=2, y=y)
    assert (y[:128] == 11).all()


def test_launches_are_ordered_and_share_what_is_initialised():
    y, fresh = zeros(), zeros()
    emulate("if (!y[tid]) { y[tid] = 1; fresh[tid] = tid; } else y[tid] = fresh[63 - tid];",
            uninitialised={"fresh"}, launches=2, y=y, fresh=fresh)  # fmt: skip
    assert y[:64].tolist() == list(reversed(range(64)))


def test_a_chain_of_releases_orders_blocks():
    flags, y = zeros(300), zeros(300 * 64)
    body = """if (bx && !tid) while (!pt::atomic_load<pt::acquire, int>(flags + (bx - 1)));
    pt::sync();
    y[bx * 64 + tid] = bx ? y[(bx - 1) * 64 + (tid ^ 1)] + y[tid] : 1;
    pt::sync();
    if (tid == 5) pt::atomic_store<pt::release, int>(flags + bx, 1);"""
    emulate(body, blocks=300, flags=flags, y=y)
    assert (y.reshape(300, 64) == np.arange(1, 301)[:, None]).all()


def test_the_last_block_sees_all_the_others():
    y, n = zeros(), zeros(2)
    body = """y[bx] = bx;
    if (pt::atomic_add<pt::acq_rel, int>(n + 0, 1) == 99) for (int i = 0; i < 100; ++i) n[1] = n[1] + y[i];"""
    emulate(body, threads=1, blocks=100, y=y, n=n)
    assert n.tolist() == [100, 4950]


def test_threads_of_a_block_can_wait_for_each_other():
    y = zeros()
    body = """while (pt::atomic_load<pt::acquire, int>(y + 255) != tid);
    y[tid] = tid ? y[tid - 1] + 2 : 0;
    pt::atomic_store<pt::release, int>(y + 255, tid + 1);"""
    emulate(body, y=y)
    assert y[:64].tolist() == list(range(0, 128, 2))


def test_atomics_that_change_nothing_are_no_deadlock():
    y = zeros(1)
    emulate("for (int i = 0; i < n; ++i) pt::atomic_max<pt::relaxed, int>(y + 0, -cx[i]);",
            threads=1, y=y, cx=counting(1_200_000), n=np.int32(1_200_000))  # fmt: skip
    assert y[0] == 0


def test_the_seed_picks_the_order(monkeypatch):
    orders = []
    for seed in ("1", "1", "2"):
        monkeypatch.setenv("PYTILE_EMULATE_SEED", seed)
        emulate("y[tid] = pt::atomic_add<pt::relaxed, int>(y + 255, 1);", y=(y := zeros()))
        orders.append(y[:64].tolist())
    assert orders[0] == orders[1] != orders[2] and sorted(orders[2]) == list(range(64))
    monkeypatch.setenv("PYTILE_EMULATE_SEED", "soon")
    with pytest.raises(BackendError, match="PYTILE_EMULATE_SEED"):
        emulate("", y=zeros())


def test_a_pipeline_of_asynchronous_copies():
    x, y = counting(5 * 128 - 3), zeros(32)
    body = """for (int step = 0; step < 6; ++step) {
      const int at = step * 128 + tid * 4;
      if (step < 5) pt::cp_async<4>(tile + (step % 2 * 128 + tid * 4), cx + at, pt::min<int>(637 - at, 4));
      pt::cp_async_commit();
      pt::cp_async_wait<1>();
      pt::sync();
      for (int i = 0; step && i < 4; ++i) y[tid] = y[tid] + tile[(step - 1) % 2 * 128 + i * 32 + tid];
      pt::sync();
    }"""
    emulate(body, threads=32, cx=x, y=y)
    np.testing.assert_array_equal(y, np.pad(x, (0, 3)).reshape(-1, 32).sum(0))


def test_a_gemm_through_ldmatrix_and_mma():
    a, b = (aligned(support.ints(16, n, dtype="float16")) for n in (16, 8))
    y = zeros(128, np.float32)
    body = """const auto s = pt::shared<pt::half>(1024, 384);
    for (int i = tid; i < 384; i += 32) s[i] = i < 256 ? ca[i] : cb[i - 256];
    pt::sync();
    pt::regs<unsigned, 4> a; pt::regs<unsigned, 2> b; pt::regs<float, 4> c = {}; pt::regs<pt::half, 2> pair;
    pt::ldmatrix<4, false>(a + 0, s + (tid % 16 * 16 + tid / 16 * 8));
    pt::ldmatrix<2, true>(b + 0, s + (256 + tid % 16 * 8));
    pt::load<2>(pair + 0, s + (tid / 4 * 16 + tid % 4 * 2));
    if (pt::pack_word(pair + 0) != a[0]) pt::fail("the first word of A");
    pt::mma<pt::half, pt::half>(c + 0, a + 0, b + 0);
    for (int i = 0; i < 4; ++i) y[(tid / 4 + i / 2 * 8) * 8 + tid % 4 * 2 + i % 2] = c[i];"""
    emulate(body, threads=32, ca=a, cb=b, y=y)
    np.testing.assert_array_equal(y.reshape(16, 8), a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize(("dtype", "c_name"), [(np.float16, "pt::half"), (ml_dtypes.bfloat16, "pt::bfloat16")])
def test_narrow_floats_convert_as_numpy_does(dtype, c_name):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        between = exact / 2 + np.roll(exact, 1) / 2
        x = np.concatenate([exact, between, np.nextafter(between, np.float32(0)), between * np.float32(1.0000002)])
        expected = x.astype(dtype).astype(np.float32)
    narrow, y = zeros(x.size, dtype), zeros(x.size, np.float32)
    body = f"for (int i = 0; i < {x.size}; ++i) {{ h[i] = {c_name}(cx[i]); y[i] = h[i]; }}"
    emulate(body, threads=1, cx=x, h=narrow, y=y)
    np.testing.assert_array_equal(y, expected)


def test_output_arrives_even_after_a_fault(capsys):
    with pytest.raises(KernelFault):
        emulate('pt::print("%s%lld %g\\n", "é ", (pt::i64)cx[3], 0.5); pt::fail("stop");', threads=1, cx=counting())
    assert capsys.readouterr().out == "é 3 0.5\n"


def test_threads_launch_at_once():
    start = threading.Barrier(4)

    def work(n):
        start.wait()
        emulate("tile[tid] = n; pt::sync(); y[bx * 64 + tid] = tile[0];", blocks=4, y=(y := zeros()), n=np.int32(n))
        return set(y.tolist())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{0}, {1}, {2}, {3}]


def test_the_process_survives(tmp_path):
    script = """
        import faulthandler, os, platform, signal, threading
        import numpy as np
        from emulation import emulate
        from pytile.errors import KernelFault

        faulthandler.enable()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        y = np.zeros(64, np.int32)
        trap = "y[tid] = 1 << 20; y[tid] = y[tid] / n;" if platform.machine() == "x86_64" else "__builtin_trap();"
        for body in ("pt::regs<int, 1 << 22> huge; huge[0] = 1;", "*(int*)(pt::i64)n = 1;", trap):
            try:
                emulate(body, y=y, n=np.int32(0))
            except KernelFault as fault:
                print(fault.message)
        for body in ("while (n);", "while (n) { y[tid] = y[tid] + 1; pt::sync(); }"):
            emulate(body, y=y, n=np.int32(0))
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                emulate(body, y=y, n=np.int32(1))
            except KeyboardInterrupt:
                print("interrupted")
        emulate("y[tid] = tid;", y=y)
        print(y.sum())
    """
    overflow, crash, trap, *rest = support.run_python(tmp_path, script).splitlines()
    assert "stack overflow" in overflow and "crashed" in crash and ("division by zero" in trap or "crashed" in trap)
    assert rest == ["interrupted", "interrupted", "2016"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and limits the address space")
def test_code_is_unloaded_and_running_out_of_memory_is_a_fault(tmp_path):
    script = """
        import resource
        from pathlib import Path
        import numpy as np
        from emulation import emulate
        from pytile.errors import KernelFault

        y = np.zeros(1 << 27, np.int8)
        body = "for (int i = 0; i < n; i += 1024) y[i] = 1;"
        for _ in range(5):
            emulate(body, threads=1, y=y, n=np.int32(1))
        print(len({line.split()[5] for line in Path("/proc/self/maps").open() if "library.so" in line}))
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20), resource.RLIM_INFINITY))
        try:
            emulate(body, threads=1, y=y, n=np.int32(y.size))
        except KernelFault as fault:
            print(fault.message)
    """
    libraries, message = support.run_python(tmp_path, script).splitlines()
    assert libraries == "1" and "no memory left" in message


def test_the_portable_fibres_work_too(tmp_path):
    script = """
        import numpy as np
        from emulation import emulate

        y = np.zeros(128, np.int32)
        emulate("tile[tid] = tid; pt::sync(); y[bx * 64 + tid] = tile[63 - tid];", blocks=2, y=y)
        print(y.tolist() == 2 * list(range(63, -1, -1)))
    """
    assert support.run_python(tmp_path, script, CXX=f"{toolchain.compiler()[0]} -DPT_UCONTEXT") == "True\n"


@pytest.mark.parametrize("variable", ["PATH", "CXX"])
def test_a_missing_compiler_is_named(monkeypatch, tmp_path, variable):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "nothing"))
    with pytest.raises(BackendError, match=r"Install g\+\+"):
        emulate("", y=zeros())
