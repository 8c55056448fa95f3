"""A kernel with T.pdl_sync may start early, so nothing that it reads afterwards may be read before."""

import pytest
from inspection import fallback_ids, remark_ids, remarks
from numpy.testing import assert_array_equal
from support import ints, poison, run

import pytile
import pytile.language as T


def chain(n=4096, steps=1):
    """The first kernel lets the second start at once, and takes its time to write what that one reads."""

    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        between = T.alloc_global((n,), "float32")
        with T.Kernel(n // 128, threads=128) as block:
            T.pdl_trigger()
            for i in T.Parallel(128):
                value = T.alloc_var("float32", x[block * 128 + i])
                for _ in range(steps):
                    value += 1
                between[block * 128 + i] = value
        with T.Kernel(n // 128, threads=50) as block:
            T.pdl_sync()
            for i in T.Parallel(128):
                y[block * 128 + i] = between[n - 1 - block * 128 - i]

    return main


def test_the_second_kernel_sees_the_first_ones_writes(backend):
    x, steps = ints(4096), 100_000 if backend == "cuda" else 2
    assert_array_equal(run(chain(steps=steps), x, poison(4096)), x[::-1] + steps)


def test_no_load_goes_through_the_read_only_cache():
    first, second = pytile.compile(chain(), arch="sm_90a").get_ptx().split(".entry")[1:]
    assert "griddepcontrol.launch_dependents" in first
    assert "ld.global.nc" in first
    assert "ld.global.nc" not in second
    assert second.index("griddepcontrol.wait") < second.index("ld.global")


def test_before_sm_90_launches_do_not_overlap():
    kernel = pytile.compile(chain(), arch="sm_80")
    assert "griddepcontrol" not in kernel.get_ptx()
    assert "dependent-launch-declined" in fallback_ids(kernel)


def test_only_the_kernel_that_waits_gets_the_attribute(fake_gpu):
    x = ints(256)
    assert_array_equal(run(chain(256), x, poison(256)), x[::-1] + 1)
    assert [launch.attributes for launch in fake_gpu.launches] == [{}, {6: 1}]


def multiplying(place):
    @T.prim_func
    def main(a: T.Tensor((64, 256), "float16"), c: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            if place == "before":
                T.pdl_sync()
            for k in T.Pipelined(4, num_stages=2):
                if place == "inside" and k == 0:
                    T.pdl_sync()
                T.copy(a[0, k * 64], tile)
                T.gemm(tile, tile, total, transpose_B=True, clear_accum=k == 0)
            T.copy(total, c)

    return main


@pytest.mark.parametrize("place", ["before", "inside"])
def test_a_pipeline_gives_the_same(backend, place):
    a = ints(64, 256, dtype="float16")
    assert_array_equal(run(multiplying(place), a, poison(64, 64)), a.astype("float32") @ a.T)


def test_a_producer_warp_waits_too():
    kernel = pytile.compile(multiplying("before"), arch="sm_90a")
    source = kernel.get_kernel_source()
    assert "producer" in remark_ids(kernel)
    assert source.count("wait_for_prerequisites") == 2
    assert source.rindex("wait_for_prerequisites") < source.index("tma_load")


def test_no_copy_starts_ahead_of_a_wait_in_its_loop():
    kernel = pytile.compile(multiplying("inside"), arch="sm_90a")
    assert "`a`, which the loop may change" in remarks(kernel, "copy-synchronous")


def test_a_wait_does_not_undo_a_grid_barrier():
    @T.prim_func
    def main(x: T.Tensor((2,), "int32"), y: T.Tensor((2,), "int32")):
        with T.Kernel(2) as block:
            T.pdl_trigger()
            x[block] = block
            T.sync_grid()
            y[block] = x[1 - block]
            T.pdl_sync()

    assert "dependent-launch" not in remark_ids(pytile.compile(main, arch="sm_90a"))


def test_threads_that_help_with_a_copy_wait_too():
    @T.prim_func
    def main(x: T.Tensor((1024,), "int32"), y: T.Tensor((1024,), "int32")):
        with T.Kernel(1, threads=128):
            if T.get_thread_binding() < 32:
                T.pdl_sync()
                T.copy(x, y)

    lines = pytile.compile(main, arch="sm_90a").get_kernel_source().splitlines()
    first_load = next(at for at, line in enumerate(lines) if "pt::load" in line)
    assert "  pt::wait_for_prerequisites();" in lines[:first_load]  # under no condition


def unmarked(in_parts=False):
    """Three launches that say nothing of their order."""

    @T.prim_func
    def main(x: T.Tensor((256,), "float32"), y: T.Tensor((256,), "float32"), steps: T.int32):
        first, second = T.alloc_global((256,), "float32"), T.alloc_global((256,), "float32")
        with T.Kernel(2, threads=128) as block:
            at = block * 128 + T.get_thread_binding()
            value = T.alloc_var("float32", x[at])
            for _ in range(steps):
                value += 1
            first[at] = value
        with T.Kernel(1, threads=256):
            for i in T.Parallel(256):
                second[i] = first[255 - i]
        with T.Kernel(1, threads=256):
            for part in range(8) if in_parts else [0]:
                for i in T.Parallel(32 if in_parts else 256):
                    y[part * 32 + i] = second[part * 32 + i] * 2

    return main


def test_launches_that_the_compiler_chains_keep_their_order(backend):
    x, y, steps = ints(256), poison(256), 100_000 if backend == "cuda" else 2
    pytile.compile(unmarked())(x, y, steps)
    assert_array_equal(y, (x[::-1] + steps) * 2)


def test_a_chained_launch_waits_before_it_loads():
    first, second, _ = pytile.compile(unmarked(), arch="sm_90a").get_ptx().split(".entry")[1:]
    assert "griddepcontrol" not in first
    assert second.index("griddepcontrol.wait") < second.index("ld.global")
    assert "ld.global.nc" not in second


def test_a_launch_that_loads_after_it_stores_is_not_chained():
    last = pytile.compile(unmarked(in_parts=True), arch="sm_90a").get_ptx().split(".entry")[-1]
    assert "griddepcontrol" not in last and "ld.global.nc" in last
    for options in {"arch": "sm_80"}, {"arch": "sm_90a", "pass_configs": {"pytile.disable_chained_launches": True}}:
        assert "dependent-launch" not in remark_ids(pytile.compile(unmarked(), **options))


@pytest.mark.parametrize("length", [512, 510])
def test_a_launch_with_streaming_loads_does_not_take_them_past_a_wait(length):
    @T.prim_func
    def main(x: T.Tensor((512,), "float32"), y: T.Tensor((512,), "float32")):
        with T.Kernel(1, threads=32):
            T.fill(x, 1)
        with T.Kernel(1, threads=32):
            tile = T.alloc_fragment(length, "float32")
            T.copy(x[:length], tile, eviction_policy="evict_first")
            T.copy(tile, y[:length])

    ptx = pytile.compile(main, arch="sm_90a").get_ptx()
    assert "ld.global.cs.nc" in ptx and "griddepcontrol" not in ptx
