"""What the by-hand Hopper names trace to, and what they refuse."""

import pytest
from tracing import assert_refused, find, host, indented

import pytile
from pytile import ir


def block(body, launch="4, threads=384, cluster_dims=2"):
    """A kernel with a shared tile `s`, a fragment `f`, two mbarriers `bars`, and the indices `b` and `t`."""
    return host(f"""
with T.Kernel({launch}) as b:
    t = T.get_thread_binding()
    s, f = T.alloc_shared((4, 8), "float32"), T.alloc_fragment((4, 4), "float32")
    bars = T.alloc_barrier([1, 128])
{indented(body, 1)}""")


@pytest.mark.parametrize(
    ("arguments", "tma"),
    [
        ("", None),
        ("disable_tma=True", False),
        ("prefer_instruction='tma'", True),
        ("prefer_instruction='cp_async'", False),
        ("prefer_instruction='sync'", False),
        ("prefer_instruction='tma', disable_tma=True", False),
    ],
)
def test_a_copy_carries_its_wish_for_tma(arguments, tma):
    (copy,) = find(block(f"T.copy(m, s, {arguments})"), ir.Copy)
    assert copy.tma is tma


def test_each_name_becomes_its_node():
    main = block("""
        with T.ws(0):
            T.set_max_nreg(24, 0)
            T.tma_copy(m[0, 0], s, barrier=bars[-2], multicast=True)
            T.mbarrier_arrive(bars[0], cta_id=1 - T.block_rank_in_cluster())
        with T.ws(2, 1):
            T.set_max_nreg(240, 1)
            T.mbarrier_wait_parity(bars[n % 2], n > 3)
            T.wgmma_gemm(s, s, f, transpose_B=True)
            T.wait_wgmma(1)
            T.fence_proxy_async()
            T.tma_copy(s, m)
    """)
    (kernel,), (init,), (producer, consumer) = (find(main, kind) for kind in (ir.Kernel, ir.MBarrierInit, ir.WarpRole))
    assert (kernel.cluster, init.counts, init.buffer.name) == (2, (1, 128), "bars")
    assert (producer.first, producer.count, consumer.first, consumer.count) == (0, 128, 128, 256)
    fewer, load, arrive = producer.body
    more, wait, gemm, wait_gemms, fence, store, _commit = consumer.body
    assert fence.name == "fence_proxy_async"
    assert (fewer.count, fewer.increase, more.count, more.increase) == (24, False, 240, True)
    assert (
        load.multicast and load.index == ir.ZERO and load.mbarriers is arrive.mbarriers is wait.mbarriers is init.buffer
    )
    assert arrive.rank.dtype == wait.parity.dtype == "int32"
    assert gemm.asynchronous and wait_gemms.pending == 1 and store.tma is True


def test_cluster_code_is_plain_code_in_a_cluster_of_one():
    body = "T.tma_copy(m, s, barrier=bars[0], multicast=True)\nT.barrier_arrive(bars[1], T.block_rank_in_cluster())"
    main = block(body, "3, cluster_dims=(1, 1, 1)")
    assert not find(main, ir.TmaLoad)[0].multicast and find(main, ir.MBarrierArrive)[0].rank is None


def test_panels_never_split_a_cluster():
    assert find(block("T.use_swizzle(4)"), ir.Kernel)[0].panel == 0
    assert find(block("T.use_swizzle(4)", "4"), ir.Kernel)[0].panel == 4


def test_an_mbarriers_index_is_a_snapshot():
    (arrive,) = find(block("k = T.alloc_var('int32')\nbar = bars[k]\nk = 1\nT.barrier_arrive(bar)"), ir.MBarrierArrive)
    assert isinstance(arrive.index, ir.Var)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("T.copy(m, s, prefer_instruction='dma')", "prefer_instruction must be one of"),
        ("with T.ws(): pass", "neighbouring"),
        ("with T.ws(0, 2): pass", "neighbouring"),
        ("with T.ws(1, 1): pass", "each once"),
        ("with T.ws(-1): pass", "at least 0"),
        ("with T.ws(n): pass", "constant integer"),
        ("with T.ws(2, 3): pass", "only 384 threads"),
        ("for i in T.Parallel(8):\n    with T.ws(0): pass", "out of the T.Parallel"),
        ("with T.ws(0):\n    return", "cannot leave a T.ws"),
        ("with T.ws(0):\n    if n > 0:\n        return", "cannot leave a T.ws"),
        ("for i in range(n):\n    with T.ws(0):\n        break", "cannot leave a T.ws"),
        ("for i in (1, 2):\n    with T.ws(0):\n        continue", "cannot leave a T.ws"),
        ("while True:\n    with T.ws(0):\n        break", "cannot leave a T.ws"),
        ("with T.ws(0):\n    v = x[t]\ny[t] = v", "outside the block that defined it"),
        ("with T.ws(0):\n    g = T.alloc_fragment(4, 'int32')\nwith T.ws(0):\n    T.clear(g)", "outside the block"),
        ("T.alloc_barrier(0)", "at least 1"),
        ("T.alloc_barrier([])", "one or more"),
        ("T.alloc_barrier([1, 2**20])", "1048575"),
        ("T.barrier_arrive(bars)", "such as `bars[0]`"),
        ("T.barrier_arrive(bars[2])", "outside `bars`"),
        ("T.barrier_arrive(bars[0:1])", "must be a scalar"),
        ("T.barrier_arrive(s[0, 0])", "from T.alloc_barrier"),
        ("T.barrier_arrive(bars[0], cta_id=2)", "below the cluster's size, 2"),
        ("T.barrier_wait(bars[0], 0.5)", "must be an integer"),
        ("for i in T.Parallel(8):\n    T.barrier_arrive(bars[0])", "out of the T.Parallel"),
        ("for i in T.Parallel(8):\n    T.barrier_wait(bars[0], 0)", "out of the T.Parallel"),
        ("bars[0] = 1", "cannot be assigned"),
        ("y[0] = bars[0]", "must be a scalar"),
        ("T.clear(bars)", "must be a buffer"),
        ("T.tma_copy(m, s)", "needs an mbarrier"),
        ("T.tma_copy(x, s[0, :], barrier=bars[0])", "cannot convert int32 to float32"),
        ("T.tma_copy(m[0, 0], f, barrier=bars[0])", "not global to fragment"),
        ("T.tma_copy(m[0, 0], s[0, 0], barrier=bars[0])", "not one element"),
        ("T.tma_copy(s, m, barrier=bars[0])", "takes neither"),
        ("T.tma_copy(s, m, multicast=True)", "takes neither"),
        ("T.wgmma_gemm(s, s, f)", "T.wgmma_gemm multiplies"),
        ("T.wait_wgmma(-1)", "at least 0"),
        ("T.wait_wgmma(n)", "constant integer"),
        ("T.set_max_nreg(40, 0)", "directly in a `with T.ws"),
        ("with T.ws(0):\n    if n > 0:\n        T.set_max_nreg(40, 0)", "directly in a `with T.ws"),
        ("with T.ws(0):\n    T.set_max_nreg(44, 0)", "multiple of 8"),
        ("with T.ws(0):\n    T.set_max_nreg(16, 0)", "from 24 to 256"),
        ("with T.ws(0):\n    T.set_max_nreg(40, 2)", "True or False"),
        ("for i in T.Persistent([], 4, b): pass", "at least one extent"),
        ("for i in T.Persistent([-1], 4, b): pass", "at least 0"),
        ("for i in T.Persistent([8], 0, b): pass", "wave_size must be at least 1"),
        ("for i in T.Persistent([8], 4, -1): pass", "cannot be negative"),
        ("for i in T.Persistent([8, 8], 4, b, group_size=0): pass", "group_size must be at least 1"),
    ],
)
def test_refusals(body, words):
    assert_refused(block, body, words)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("with T.Kernel(3, cluster_dims=2): pass", "not a multiple of cluster_dims=2"),
        ("with T.Kernel(18, cluster_dims=18): pass", "1 to 16 blocks"),
        ("with T.Kernel(4, 3, cluster_dims=(2, 2, 1)): pass", "3 blocks along y"),
        ("with T.Kernel(4, cluster_dims=n): pass", "constant integer"),
        ("with T.Kernel(1):\n    T.barrier_arrive(T.alloc_barrier(1), cta_id=n)", "needs a cluster"),
        ("with T.Kernel(1):\n    b = T.alloc_barrier(1)\nwith T.Kernel(1):\n    T.barrier_arrive(b)", "outside the"),
        ("with T.ws(0): pass", "runs on the device"),
        ("T.alloc_barrier(1)", "runs on the device"),
        ("T.fence_proxy_async()", "runs on the device"),
    ],
)
def test_refusals_of_launches(body, words):
    assert_refused(host, body, words)


def test_a_macro_may_allocate_mbarriers_and_return_early_inside_a_role():
    main = block("""
        def make():
            return T.alloc_barrier(128)
        def work(bar):
            T.set_max_nreg(40, 0)
            if n > 0:
                return
            T.barrier_arrive(bar)
        own = make()
        with T.ws(0):
            work(own)
    """)
    (kernel,), (role,) = find(main, ir.Kernel), find(main, ir.WarpRole)
    assert sum(isinstance(stmt, ir.MBarrierInit) for stmt in kernel.body) == 2
    assert [type(stmt) for stmt in role.body] == [ir.SetMaxNReg, ir.If]


def test_the_names_work_only_in_a_kernel():
    with pytest.raises(pytile.CompileError, match="works only inside a function"):
        pytile.language.alloc_barrier(1)
