"""Under torch's tracers a call is either in the graph or an error. It is never left out."""

import pytest

import pytile
import pytile.language as T

pytestmark = pytest.mark.filterwarnings("ignore:.*(the trace|torch.jit)")


def doubled(x):
    y = T.empty(x.shape, x.dtype)
    with T.Kernel(1, threads=32):
        for i in T.Parallel(x.shape[0]):
            y[i] = x[i] * 2
    return y


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def x(request, torch):
    request.getfixturevalue("cuda_torch" if request.param == "cuda" else "interpret")
    return torch.tensor([3.0, 1.0, 4.0, 2.0], device=request.param)


@pytest.fixture(params=["make_fx", "pre_dispatch", "symbolic", "jit.trace"])
def trace(request, torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    if request.param == "jit.trace":
        return lambda function, x: torch.jit.trace(lambda x: function(x), x)
    options = {"pre_dispatch": {"pre_dispatch": True}, "symbolic": {"tracing_mode": "symbolic"}}.get(request.param, {})
    return lambda function, x: make_fx(lambda x: function(x), **options)(x)


def direct_calls(x):
    tuned = pytile.autotune([{}], progress=False, warmup=0, rep=1)(pytile.kernel(doubled))
    return pytile.kernel(doubled), pytile.kernel(doubled).compile(x), pytile.fuse(lambda x: x * 2), tuned


def test_a_direct_call_is_refused_whether_cold_or_warm(trace, x):
    for call in direct_calls(x):
        for _ in range(2):
            with pytest.raises(pytile.ArgumentError, match="`x` is being traced by .* pytile.torch.custom_op"):
                trace(call, x)
            assert call(x).tolist() == call(x).tolist() == [6, 2, 8, 4]


def test_operators_and_ready_made_kernels_are_recorded(trace, torch, x):
    operator = pytile.torch.custom_op("tracers::doubled", pytile.kernel(doubled))

    def attend(x):
        heads = x.view(1, 1, 1, 4)
        return pytile.ops.attention(heads, heads, heads).view(4)

    for ours, theirs in [
        (operator, lambda x: x * 2),
        (lambda x: pytile.ops.cumsum(x, 0), lambda x: x.cumsum(0)),
        (lambda x: pytile.ops.cummax(x, 0), lambda x: x.cummax(0).values),
        (pytile.ops.softmax, lambda x: x.softmax(0)),
        (attend, lambda x: x),
    ]:
        ours(x)
        torch.testing.assert_close(trace(ours, x)(x - 7), theirs(x - 7))


def test_jit_trace_keeps_a_kernel_inside_an_autograd_function(torch, x):
    for call in direct_calls(x):

        class Doubled(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return call(x)

        assert torch.jit.trace(lambda x: Doubled.apply(x), x)(x + 1).tolist() == [8, 4, 10, 6]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_mode_that_records_no_graph_changes_nothing(x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        assert pytile.kernel(doubled)(x).tolist() == [6, 2, 8, 4]
        assert pytile.ops.cummax(x, 0).tolist() == [3, 3, 4, 4]


def test_a_tangent_is_not_dropped(torch, x):
    forward = torch.autograd.forward_ad
    with forward.dual_level():
        assert pytile.ops.cumsum(x, 0).tolist() == [3, 4, 8, 10]
        with pytest.raises(pytile.ArgumentError, match="forward-mode"):
            pytile.ops.cumsum(forward.make_dual(x, x), 0)
