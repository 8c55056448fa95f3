"""The emulator's mbarriers, named barriers, clusters, TMA and wgmma, on hand-written CUDA."""

import numpy as np
import pytest
import support
from emulation import aligned, function, launch, needs_compiler, tensor_map

from pytile import target
from pytile.cpu import emulator
from pytile.errors import InternalError, KernelFault

pytestmark = needs_compiler

# `x` and `y` are 64 x 64 halves, and one box of `from` and `to` is all of them. Each mbarrier takes one arrival,
# but `bar + 2` takes one from each warp of a warpgroup. The first line of a body is line 1 of "user.py".
PRELUDE = """#include <scalar.cuh>
#include <hopper.cuh>
using namespace pt;
PT_DEFINE_WGMMA(multiply, 64, half, half, float, u64, false, false, "")
PT_DEFINE_WGMMA(multiply_narrow, 8, half, half, float, u64, false, false, "")
PT_DEFINE_WGMMA(multiply_registers, 64, half, half, float, ptr<unsigned>, false, false, "")
#define DESCRIBE(step) matrix_descriptor<16, 1024, 128>(tile, 32 * (step))
#define LOAD if (!tid) { mbarrier_expect_tx(bar, 8192); tma_load(tile, from, bar, 0, 0); mbarrier_arrive(bar); }
#define FILL for (int i = tid; i < 4096; i += threads) tile[i] = half(1.0f);
#define READY LOAD mbarrier_wait(bar, 0); regs<float, 32> d; regs<unsigned, 4> a = {};
#define START wgmma_fence(); multiply(d + 0, DESCRIBE(0), DESCRIBE(0), false); wgmma_commit();
"""
KERNEL = """extern "C" __global__ void {name}(const __grid_constant__ TensorMap from,
    const __grid_constant__ TensorMap to, const __grid_constant__ TensorMap narrow, ptr<half> x, ptr<half> y) {{
  const int tid = thread_index(), bx = block_x(), threads = {threads};
  const ptr<half> tile = shared<half>(0, 8192);
  const ptr<u64> bar = shared<u64>(16384, 4);
  const ptr<int> words = shared<int>(17408, 256);
  if (!tid) {{ mbarrier_init(bar, 1); mbarrier_init(bar + 1, 1); mbarrier_init(bar + 2, 4); fence_mbarrier_init(); }}
  {sync};
#line 1 "user.py"
{body}
}}
#line 1 "prelude.cu"
"""


def case(body, message=None, *lines, threads=128, cluster=1):
    """A kernel, what its fault says, and the lines that the fault names."""
    return body, message, set(lines), threads, cluster


FAULTS = {
    # Order.
    "named_barrier_leaves_others_out": case(
        "words[tid] = 0; sync(); if (tid < 64) { words[tid] = 1; sync_named<1, 64>(); }\n"
        "else { sync_named<2, 64>(); words[tid] = words[0]; }",
        "data race", 1, 2,
    ),
    "named_barrier_counts_differ": case(
        "if (tid < 32) sync_named<1, 96>();\nelse sync_named<1, 128>();", "divergent barrier.*named barrier 1"
    ),
    "named_barrier_of_half_warps": case("if (tid % 2) sync_named<1, 64>();", "divergent barrier.*part of the warp", 1),
    "named_barrier_lacks_a_warp": case(
        "if (tid < 64) sync_named<3, 96>();", r"(?s)deadlock.*threads 0 to 63.*barrier 3, which has 64 of 96.*exited", 1
    ),
    "lane_speaks_only_for_itself": case(
        "words[tid] = 0; sync(); if (tid < 32) words[tid] = 1; if (!tid) mbarrier_arrive(bar);\n"
        "if (tid == 64) { mbarrier_wait(bar, 0); words[99] = words[5]; }",
        "data race", 1, 2,
    ),
    "write_after_arrival": case(
        "words[tid] = 0; sync(); if (!tid) { mbarrier_arrive(bar); words[0] = 1; }\n"
        "if (tid == 64) { mbarrier_wait(bar, 0); words[99] = words[0]; }",
        "data race", 1, 2,
    ),
    "block_barrier_in_a_cluster": case(
        "if (!tid && bx % 2 == 0) y[bx] = half(1.0f); sync();\nif (!tid && bx % 2) y[bx - 1] = half(2.0f);",
        "data race", 1, 2, cluster=2,
    ),
    # mbarriers.
    "never_initialised": case("mbarrier_arrive(bar + 3);", "uninitialised read", 1),
    "overwritten": case("if (!tid) bar[0] = 5; sync();\nmbarrier_wait(bar, 0);", "mbarrier misuse.*other data", 2),
    "initialised_twice": case("if (!tid) mbarrier_init(bar, 1);", "mbarrier misuse.*again", 1),
    "no_arrivals": case("if (!tid) mbarrier_init(bar + 3, 0);", "mbarrier misuse.*0 arrivals", 1),
    "parity_of_two": case("mbarrier_wait(bar, 2);", "mbarrier misuse.*parity 2", 1),
    "not_published": case(
        "if (!tid) { mbarrier_init(bar + 3, 1);\ntma_load(tile, from, bar + 3, 0, 0); }",
        "missing fence.*fence_mbarrier_init", 1, 2,
    ),
    "too_few_arrivals": case(
        "if (tid < 3) mbarrier_arrive(bar + 2);\nmbarrier_wait(bar + 2, 0);",
        r"(?s)deadlock.*threads 0 to 127 of block 0: at line 2.*phase 0 of mbarrier 2.*3 of 4 arrivals", 2,
    ),
    "too_many_arrivals": case("LOAD\nif (!tid) mbarrier_arrive(bar);", "mbarrier misuse.*all its 1 arrivals", 2),
    "too_many_bytes_expected": case(
        "if (!tid) mbarrier_expect_tx(bar, 16); LOAD\nmbarrier_wait(bar, 0);", r"(?s)deadlock.*8192 of 8208 bytes", 2
    ),
    "too_few_bytes_expected": case(
        "if (!tid) { mbarrier_expect_tx(bar, 16); tma_load(tile, from, bar, 0, 0);\nmbarrier_arrive(bar); }",
        "mbarrier misuse.*expects 16 bytes.*8192", 1, 2,
    ),
    "bytes_after_the_arrival": case("LOAD\nif (!tid) mbarrier_expect_tx(bar, 16);", "mbarrier misuse.*last arrival", 2),
    "too_many_bytes_for_a_phase": case("if (!tid) mbarrier_expect_tx(bar, 1 << 20);", "mbarrier misuse.*1048576", 1),
    "overtaken_wait": case(
        "if (!tid) mbarrier_arrive(bar); mbarrier_wait(bar, 0);\nif (!tid) mbarrier_arrive(bar);",
        "mbarrier misuse.*would hang", 1, 2,
    ),
    # TMA.
    "read_before_the_wait": case("LOAD sync();\ny[tid] = tile[tid];", "data race.*asynchronous copy", 1, 2),
    "wrong_parity": case("LOAD sync(); mbarrier_wait(bar, 1);\ny[tid] = tile[tid];", "asynchronous copy", 1, 2),
    "only_another_thread_waited": case(
        "LOAD if (!tid) mbarrier_wait(bar, 0);\n"
        "if (tid == 64) { mbarrier_wait(bar + 1, 1); y[0] = tile[0]; }",
        "data race.*a TMA load wrote, with no wait for its mbarrier", 1, 2,
    ),
    "load_over_a_read": case(
        "FILL fence_proxy_async(); sync(); if (tid == 64) y[0] = tile[0];\nLOAD mbarrier_wait(bar, 0);",
        "data race", 1, 2,
    ),
    "load_over_an_unfenced_read": case(
        "FILL fence_proxy_async(); sync();\nif (tid == 64) y[0] = tile[0];\nsync(); LOAD mbarrier_wait(bar, 0);",
        "missing fence.*TMA load.*thread 64", 2, 3,
    ),
    "load_over_an_unfenced_write": case("FILL sync();\nLOAD mbarrier_wait(bar, 0);", "missing fence.*TMA load", 1, 2),
    "only_the_loader_fences": case(
        "FILL fence_proxy_async(); sync();\nif (tid == 64) y[0] = tile[0];\nsync(); fence_proxy_async(); LOAD",
        "missing fence.*thread 64", 2, 3,
    ),
    "load_of_a_written_tensor": case(
        "if (tid == 64) x[9] = half(5.5f);\nLOAD mbarrier_wait(bar, 0);", "data race", 1, 2
    ),
    "exit_with_a_load": case("LOAD", "early exit.*TMA load is in flight", 1),
    "misaligned_tile": case("if (!tid) tma_load(tile + 32, from, bar, 0, 0);", "misaligned.*128", 1),
    "misaligned_coordinate": case("if (!tid) tma_load(tile, from, bar, 4, 0);", "misaligned.*element 4", 1),
    "box_past_the_tile": case("if (!tid) tma_load(tile + 4160, from, bar, 0, 0);", "out-of-range", 1),
    "wrong_rank": case("if (!tid) tma_load(tile, from, bar, 0);", "bad tensor map.*rank 2", 1),
    "rows_below_the_swizzle": case("if (!tid) tma_load(tile, narrow, bar, 0, 0);", "bad tensor map.*64 bytes", 1),
    "negative_store": case("if (!tid) tma_store(to, tile, 0, -1);", "out-of-range.*coordinate -1", 1),
    "store_of_nothing": case("if (!tid) tma_store(to, tile, 0, 0);", "uninitialised read", 1),
    "store_without_a_fence": case("FILL sync();\nif (!tid) tma_store(to, tile, 0, 0);", "missing fence", 1, 2),
    "fence_before_the_write": case(
        "fence_proxy_async(); FILL sync();\nif (!tid) tma_store(to, tile, 0, 0);", "missing fence", 1, 2
    ),
    "fence_after_the_barrier": case(
        "FILL sync(); fence_proxy_async();\nif (!tid) tma_store(to, tile, 0, 0);", "missing fence", 1, 2
    ),
    "fence_before_a_copy_lands": case(
        "for (int i = tid * 8; i < 4096; i += 1024) cp_async<8>(tile + i, x + i);\n"
        "cp_async_commit(); fence_proxy_async(); cp_async_wait<0>(); sync(); if (!tid) tma_store(to, tile, 0, 0);",
        "missing fence", 1, 2,
    ),
    "stmatrix_without_a_fence": case(
        "READY sync(); stmatrix(tile + tid * 8, a + 0); sync();\nif (!tid) tma_store(to, tile, 0, 0);",
        "missing fence", 1, 2,
    ),
    "source_reused": case(
        "READY if (!tid) { tma_store(to, tile, 0, 0); tma_store_commit(); } sync();\nFILL", "TMA store.*no wait", 1, 2
    ),
    "source_reused_without_a_barrier": case(
        "READY if (!tid) { tma_store(to, tile, 0, 0); tma_store_commit(); } sync(); tma_store_wait<false>();\nFILL",
        "data race.*TMA store", 1, 2,
    ),
    "store_never_committed": case(
        "READY if (!tid) { tma_store(to, tile, 0, 0); tma_store_wait<true>(); }", "early exit.*TMA store", 1
    ),
    "stored_but_not_written": case(
        "READY if (!tid) { tma_store(to, tile, 0, 0); tma_store_commit(); tma_store_wait<false>();\nx[0] = y[0]; }",
        "data race.*'y'.*asynchronous copy", 1, 2,
    ),
    # Clusters.
    "peer_may_have_exited": case(
        "if (!tid && bx % 2) mbarrier_arrive_at(bar, 0);", "early exit.*mbarrier of block 0", 1, cluster=2
    ),
    "rank_outside": case("if (!tid) mbarrier_arrive_at(bar, 2);", "out-of-range.*rank 2", 1, cluster=2),
    "mask_outside": case(
        "if (!tid) tma_load_multicast(tile, from, bar, 7, 0, 0);", "out-of-range.*0x7", 1, cluster=2
    ),
    "peer_not_ready": case(
        "if (!tid) { mbarrier_init(bar + 3, 1); fence_mbarrier_init(); } sync();\n"
        "if (!tid) mbarrier_arrive_at(bar + 3, 1 - bx % 2);",
        "data race|uninitialised", 2, cluster=2,
    ),
    "multicast_over_a_peers_read": case(
        "FILL fence_proxy_async(); sync_cluster(); if (bx % 2 && tid == 5) y[bx] = tile[0]; sync();\n"
        "if (bx % 2 == 0 && !tid) tma_load_multicast(tile, from, bar, 3, 0, 0);",
        "data race.*rank 1", 1, 2, cluster=2,
    ),
    "cluster_barrier_is_stuck": case(
        "if (bx % 2) sync_cluster(); else mbarrier_wait(bar, 0);", r"(?s)deadlock.*block 1.*cluster's barrier", 1,
        cluster=2,
    ),
    # wgmma.
    "first_without_a_fence": case("READY\nmultiply(d + 0, DESCRIBE(0), DESCRIBE(0), false);", "missing fence", 2),
    "touched_since_the_fence": case(
        "READY wgmma_fence(); d[7] = 0;\nmultiply(d + 0, DESCRIBE(0), DESCRIBE(0), false);",
        "missing fence.*element 7", 2,
    ),
    "a_written_since_the_fence": case(
        "READY wgmma_fence(); a[1] = 0;\nmultiply_registers(d + 0, a + 0, DESCRIBE(0), false);", "missing fence", 2
    ),
    "adds_to_nothing": case(
        "READY wgmma_fence();\nmultiply(d + 0, DESCRIBE(0), DESCRIBE(0), true);", "uninitialised read", 2
    ),
    "d_read_early": case("READY START\ny[tid] = half((float)d[31]);", "data race.*reads element 31.*wgmma", 1, 2),
    "d_left_by_the_wait": case("READY START wgmma_wait<1>();\nd[0] = 0;", "data race.*wgmma", 1, 2),
    "a_written_early": case(
        "READY wgmma_fence(); multiply_registers(d + 0, a + 0, DESCRIBE(0), false);\na[3] = 0;", "wgmma is still", 1, 2
    ),
    "d_shared_by_two_shapes": case(
        "READY START\nmultiply_narrow(d + 0, DESCRIBE(0), DESCRIBE(0), true);", "data race.*another wgmma", 1, 2
    ),
    "operand_without_a_fence": case("FILL sync(); regs<float, 32> d;\nSTART", "missing fence.*fence_proxy_async", 1, 2),
    "operand_never_written": case("regs<float, 32> d;\nSTART", "uninitialised read", 2),
    "operand_overwritten": case("READY START sync();\nFILL", "data race.*wgmma.*no wait", 1, 2),
    "one_warp_waited": case("READY START wgmma_wait<0>(); sync_warp();\nFILL", "data race", 1, 2),
    "stage_released_early": case(
        "if (tid < 128) { READY START if (tid % 32 == 0) mbarrier_arrive(bar + 2); wgmma_wait<0>(); }\n"
        "if (tid == 128) { mbarrier_wait(bar + 2, 0); tma_load(tile, from, bar + 1, 0, 0); }",
        "data race.*wgmma.*nothing orders", 1, 2, threads=160,
    ),
    "operand_past_the_tile": case(
        "READY wgmma_fence();\nmultiply(d + 0, DESCRIBE(0), DESCRIBE(512), false);", "out-of-range", 2
    ),
    "made_up_descriptor": case("READY wgmma_fence();\nmultiply(d + 0, 0, 0, false);", "bad descriptor", 2),
    "misaligned_descriptor": case("matrix_descriptor<16, 16, 0>(tile, 8);", "misaligned", 1),
    "exit_with_a_wgmma": case("READY\nSTART", "early exit.*wgmma", 2),
    "three_warps": case("READY\nif (tid < 96) { START wgmma_wait<0>(); }", "divergent warp.*never reaches", 2),
    "partial_warpgroup": case("if (tid >= 128) wgmma_fence();", "divergent warp.*whole warpgroup", 1, threads=160),
    "warps_disagree": case(
        "READY wgmma_fence();\nmultiply(d + 0, DESCRIBE(tid / 32), DESCRIBE(0), false);"
        "wgmma_commit(); wgmma_wait<0>();",
        "divergent warp.*other operands", 2,
    ),
    "lanes_disagree": case(
        "READY wgmma_fence();\nmultiply(d + 0, DESCRIBE(tid % 2), DESCRIBE(0), false);", "different operands", 2
    ),
    "pool_too_small": case(
        "if (tid < 128) setmaxnreg<48, false>();\nelse setmaxnreg<232, true>();",
        r"(?s)deadlock.*232 registers", 2, threads=384,
    ),
    "raise_that_lowers": case(
        "if (tid < 128) setmaxnreg<24, false>();\nelse if (tid < 256) setmaxnreg<160, true>();\n"
        "else setmaxnreg<240, true>();",
        "register misuse.*raise.*168 to 160", 2, threads=384,
    ),
    "lowering_that_raises": case("setmaxnreg<176, false>();", "register misuse.*168 to 176", 1, threads=384),
}  # fmt: skip

# Each of these leaves x, or x times its transpose, in y.
COPIES = {
    "load_and_store": case(
        "READY if (!tid) { tma_store(to, tile, 0, 0); tma_store_commit(); tma_store_wait<false>(); }"
    ),
    "written_stores_can_be_read": case(
        """READY if (!tid) { tma_store(to, tile, 0, 0); tma_store_commit(); tma_store_wait<true>(); } sync();
        FILL y[tid] = half((float)y[tid]);"""
    ),
    "a_lane_speaks_for_its_warp": case(
        """if (tid < 128) {
          for (int i = tid; i < 4096; i += 128) tile[i] = x[i];
          sync_warp();
          if (tid % 32 == 7) mbarrier_arrive(bar + 2);
        } else {
          mbarrier_wait(bar + 2, 0);
          for (int i = tid - 128; i < 4096; i += 32) y[i] = tile[i];
        }""",
        threads=160,
    ),
    "named_barriers_outlive_other_roles": case(
        """if (tid >= 64) return;
        for (int i = tid; i < 4096; i += 64) {
          tile[tid] = x[i]; sync_named<1, 64>(); y[i ^ 63] = tile[tid ^ 63]; sync_named<1, 64>();
        }"""
    ),
    "an_atomic_passes_on_what_an_mbarrier_told": case(
        """if (!tid) words[0] = 0; sync();
        if (tid == 1) { for (int i = 0; i < 4096; ++i) tile[i] = x[i]; mbarrier_arrive(bar); }
        if (tid == 40) { mbarrier_wait(bar, 0); atomic_store<release, int>(words + 0, 1); }
        if (tid == 80) {
          while (!atomic_load<acquire, int>(words + 0));
          for (int i = 0; i < 4096; ++i) y[i] = tile[i];
        }"""
    ),
    "multicast": case(
        """if (!tid) { mbarrier_expect_tx(bar, 8192); if (bx) tma_load_multicast(tile, from, bar, 3, 0, 0);
        mbarrier_arrive(bar); } mbarrier_wait(bar, 0);
        if (!tid && !bx) { tma_store(to, tile, 0, 0); tma_store_commit(); tma_store_wait<false>(); }""",
        cluster=2,
    ),
    "a_peer_that_is_waited_for": case(
        """if (!tid && bx) { for (int i = 0; i < 4096; ++i) y[i] = half(1.0f); mbarrier_arrive_at(bar, 0); }
        if (!bx) { mbarrier_wait(bar, 0); for (int i = tid; i < 4096; i += 128) y[i] = x[i]; }""",
        cluster=2,
    ),
}  # fmt: skip
PIPELINE = """
if (tid >= threads - 128) {
  setmaxnreg<24, false>();
  for (int step = 0; tid == threads - 128 && step < 4; ++step) {
    mbarrier_wait(bar + 2, step % 2 ^ 1);
    mbarrier_expect_tx(bar, 8192); tma_load(tile, from, bar, 0, 0); mbarrier_arrive(bar);
  }
  return;
}
setmaxnreg<240, true>();
if (tid >= 128) return;
regs<float, 32> d;
for (int step = 0; step < 4; ++step) {
  mbarrier_wait(bar, step % 2);
  wgmma_fence(); multiply(d + 0, DESCRIBE(step), DESCRIBE(step), step > 0); wgmma_commit(); wgmma_wait<0>();
  if (tid % 32 == 0) mbarrier_arrive(bar + 2);
}
for (int i = 0; i < 32; ++i)
  y[(tid / 32 * 16 + tid % 32 / 4 + i / 2 % 2 * 8) * 64 + i / 4 * 8 + tid % 4 * 2 + i % 2] = half((float)d[i]);"""
GEMMS = {f"pipeline_of_{threads}": case(PIPELINE, threads=threads) for threads in (256, 384)}
CASES = FAULTS | COPIES | GEMMS


@pytest.fixture(scope="module")
def run():
    kernels, source = {}, PRELUDE
    for name, (body, _, _, threads, cluster) in CASES.items():
        kernels[name] = function(name, threads, 18432, cluster)
        source += KERNEL.format(
            name=name, threads=threads, body=body, sync="sync_cluster()" if cluster > 1 else "sync()"
        )
    module = emulator.load(source, list(kernels.values()), target.DEFAULT)

    def run(name, blocks=None):
        x, y = aligned(support.ints(64, 64, dtype="float16")), aligned(np.zeros((64, 64), np.float16))
        maps = {"from": tensor_map(x, (64, 64), 128), "to": tensor_map(y, (64, 64), 128)}
        arguments = {**maps, "narrow": tensor_map(x, (64, 32), 128), "x": x, "y": y}
        launch(module, kernels[name], arguments, (blocks or kernels[name].cluster, 1, 1))
        return x, y

    return run


@pytest.fixture
def seeds(monkeypatch):
    return (monkeypatch.setenv("PYTILE_EMULATE_SEED", str(seed)) for seed in range(4))


@pytest.mark.parametrize("name", FAULTS)
def test_faults_are_caught_at_their_lines(run, seeds, name):
    _, message, lines, _, _ = FAULTS[name]
    for _ in seeds:
        with pytest.raises(KernelFault, match=message) as caught:
            run(name)
        assert caught.value.loc.file == "user.py"
        assert all(f'"user.py", line {line}' in str(caught.value) for line in lines)


@pytest.mark.parametrize("name", COPIES)
def test_ordered_copies_pass(run, seeds, name):
    for _ in seeds:
        np.testing.assert_array_equal(*run(name))


@pytest.mark.parametrize("name", GEMMS)
def test_a_producer_feeds_a_warpgroup(run, seeds, name):
    for _ in seeds:
        x, y = run(name)
        np.testing.assert_array_equal(y, (x.astype(np.float32) @ x.T.astype(np.float32)).astype(np.float16))


def test_clusters_must_divide_the_grid(run):
    with pytest.raises(KernelFault, match="divide the grid"):
        run("multicast", blocks=3)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"address": 8}, "address"),
        ({"itemsize": 3}, "elements"),
        ({"dims": (0, 4)}, "extents"),
        ({"dims": (8,) * 6, "strides": (16,) * 5, "box": (8,) * 6}, "rank"),
        ({"strides": ()}, "one stride fewer"),
        ({"strides": (24,)}, "strides"),
        ({"strides": (-16,)}, "strides"),
        ({"box": (8, 257)}, "1 to 256"),
        ({"box": (4, 4)}, "multiple of 16 bytes"),
        ({"swizzle": 16}, "a swizzle of"),
        ({"box": (24, 4), "swizzle": 32}, "no longer than"),
    ],
)
def test_maps_that_the_driver_refuses(change, rule):
    good = {"address": 16, "itemsize": 2, "dims": (8, 4), "strides": (16,), "box": (8, 4), "swizzle": 0}
    assert len(emulator.encode_tensor_map(**good)) == 128
    with pytest.raises(InternalError, match=f"needs [^:]*{rule}"):
        emulator.encode_tensor_map(**good | change)
