"""Kernels as torch operators: schemas, opcheck, torch.compile and autograd."""

import itertools
import math

import kernels
import pytest
from support import normal

import pytile
import pytile.language as T
from pytile.support.tracebacks import is_pytile

_numbers = itertools.count()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def draw(request, torch, monkeypatch):
    request.getfixturevalue("interpret" if request.param == "cpu" else "cuda_torch")
    return lambda *shape, grad=False: torch.tensor(normal(*shape), device=request.param, requires_grad=grad)


@pytest.fixture
def register(torch):
    return lambda *args, **options: pytile.torch.custom_op(f"tests::op{next(_numbers)}", *args, **options)


@pytest.fixture
def compiled(torch, draw):
    """torch.compile, with Inductor where that needs no C++."""
    torch.compiler.reset()
    backend = "inductor" if draw(1).is_cuda else "aot_eager"
    return lambda function, **options: torch.compile(function, fullgraph=True, backend=backend, **options)


def schema(operator):
    return "(" + str(operator._opoverload._schema).split("(", 1)[1]


def opcheck(torch, operator, *args):
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytile.kernel
def cube(x, scale: T.float32 = 1.0, bias=None, block: int = 32):
    m, n = x.shape
    y = T.empty((m, n), x.dtype)
    with T.Kernel(m, threads=block) as i:
        for j in T.Parallel(n):
            y[i, j] = x[i, j] * x[i, j] * x[i, j] * scale + (0 if bias is None else bias[j])
    return y


@pytile.kernel
def cube_backward(dy, x, scale: T.float32):
    m, n = T.const("m, n")
    dy: T.Tensor((m, n), "float32")
    dx = T.empty((m, n), x.dtype)
    with T.Kernel(m, threads=32) as i:
        for j in T.Parallel(n):
            dx[i, j] = 3 * x[i, j] * x[i, j] * scale * dy[i, j]
    return dx


@pytile.kernel
def pairs(x, extra: T.int32):
    """The sums of neighbours, and `extra` more zeros than x has elements."""
    n = T.dynamic("n")
    x: T.Tensor((n,), "float32")
    sums, zeros = T.empty((T.ceildiv(n, 2),), "float32"), T.empty((n + extra,), "int8")
    with T.Kernel(n + extra, threads=1) as i:
        sums[i] = x[2 * i] + x[2 * i + 1]
        zeros[i] = 0
    return sums, zeros


@pytile.kernel
def accumulate(total, x, also: bool = False):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(x.shape[0]):
            total[i] += x[i]
            if also:
                x[i] = 0
    return total


def test_schemas_come_from_the_program(interpret, register):
    @pytile.kernel
    def options(x, kind=T.float16, tile=(2, 4), how="fast", act=abs, *, limit: float = float("inf")):
        y = T.empty((tile[0] + len(how),), kind)
        with T.Kernel(1):
            T.fill(y, T.min(act(x[0]), limit))
        return y

    for kernel, expected in [
        (cube, "(Tensor x, float scale=1., Tensor? bias=None, int block=32) -> Tensor"),
        (cube_backward, "(Tensor dy, Tensor x, float scale) -> Tensor"),
        (pairs, "(Tensor x, SymInt extra) -> (Tensor, Tensor)"),
        (accumulate, "(Tensor(a0!) total, Tensor x, bool also=False) -> Tensor"),
        (kernels.add(8), "(Tensor a, Tensor b, Tensor(a2!) c) -> ()"),
        (pytile.compile(kernels.add(8), out_idx=2), "(Tensor a, Tensor b) -> Tensor"),
        (pytile.fuse(lambda a, b, k=2.5: (a.T * k, a + b)), "(Tensor a, Tensor b, float k=2.5) -> (Tensor, Tensor)"),
        (options, '(Tensor x, ScalarType? kind=None, int[]? tile=None, str how="fast", float? limit=None) -> Tensor'),
    ]:
        operator = register(kernel)
        assert schema(operator) == expected
    torch = pytest.importorskip("torch")
    x = torch.tensor([-3.0])
    assert torch.equal(operator(x), torch.full((6,), 3, dtype=torch.float16))
    assert torch.equal(operator(x, torch.int32, [1], "a", limit=2), torch.full((2,), 2, dtype=torch.int32))


def test_a_function_with_a_backward_kernel(torch, draw, register, compiled):
    operator, x, bias = register(cube, cube_backward), draw(3, 5, grad=True), draw(5)
    opcheck(torch, operator, x, 2.0, bias)
    for function in (operator, compiled(lambda *args: operator(*args))):
        for args in [(x,), (x.T, 0.5), (x, 2.0, bias, 7)]:
            got, expected = function(*args), args[0] ** 3 * (*args, 1)[1] + (*args, 0, 0)[2]
            torch.testing.assert_close(got, expected)
            torch.testing.assert_close(torch.autograd.grad(got.sum(), x), torch.autograd.grad(expected.sum(), x))
    with pytest.raises(pytile.ArgumentError, match="a gradient for each of x, bias"):
        operator(x, bias=draw(5, grad=True)).sum().backward()


def test_a_backward_takes_what_it_names_and_nothing_else_is_kept(torch, draw, register):
    forward = pytile.fuse(lambda a, b: (T.exp(a), a * b))
    operator = register(forward, lambda first, second, b, output0, a: (first * output0 + second * b, second * a))
    a, b = draw(4, 6, grad=True), draw(6, grad=True)
    opcheck(torch, operator, a, b)
    got, expected = sum(operator(a, b)).sum(), (a.exp() + a * b).sum()
    torch.testing.assert_close(torch.autograd.grad(got, (a, b)), torch.autograd.grad(expected, (a, b)))
    y = register(pytile.fuse(lambda x: T.exp(x)), pytile.fuse(lambda dy, output: dy * output))(a)
    assert [each.data_ptr() for each in y.grad_fn.saved_tensors] == [y.data_ptr()]
    torch.testing.assert_close(torch.autograd.grad(y.sum(), a)[0], a.exp())


def test_dynamic_sizes_stay_symbolic(torch, draw, register):
    operator, graphs = register(pairs), []
    opcheck(torch, operator, draw(7), 3)
    function = torch.compile(
        lambda x: [each + 1 for each in operator(x[::2], x.shape[0])],
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, inputs: graphs.append(graph) or graph,
    )
    for n in (12, 20, 28):
        x = draw(n)
        sums, ones = function(x)
        torch.testing.assert_close(sums, x[::4] + x[2::4] + 1)
        assert ones.tolist() == [1] * (n // 2 + n)
    assert len(graphs) == 1


def test_constant_sizes_are_guarded(torch, draw, register, compiled):
    operator = register(cube)
    function = compiled(lambda x: operator(x) + 1, dynamic=True)
    for x in (draw(3, 5), draw(4, 7)):
        torch.testing.assert_close(function(x), x**3 + 1)


def test_a_bare_kernel_breaks_the_graph_and_is_not_traced(torch, draw, compiled):
    x, graphs = draw(3, 6), []
    fused = pytile.fuse(lambda a: a * a * a)
    for kernel in (cube, pytile.compile(kernels.doubled_rows(), out_idx=1), fused):
        torch.compiler.reset()
        function = torch.compile(lambda x: kernel(x + 1) - 1, backend=lambda graph, _: graphs.append(graph) or graph)
        for _ in range(2):
            assert torch.equal(function(x), kernel(x + 1) - 1)
        met = [code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()]
        assert __file__ in met and not any(map(is_pytile, met))
    assert len(graphs) == 6  # before each kernel, and after it
    with pytest.raises(Exception, match="register it with pytile.torch.custom_op"):
        compiled(lambda x: fused(x))(x)


def test_mutation(torch, draw, register, compiled):
    add, running = register(kernels.add(8)), register(accumulate)
    opcheck(torch, add, draw(8), draw(8), draw(8))
    opcheck(torch, running, draw(8), draw(8))

    def step(x, out):
        before = out * 1
        add(x, x, out[1])
        return before, running(out[0], x) * 2

    x, out = draw(8), draw(2, 8)
    old = out.clone()
    torch.testing.assert_close(compiled(step)(x, out), (old, (old[0] + x) * 2))
    torch.testing.assert_close(out, torch.stack([old[0] + x, x * 2]))


def test_a_mutating_operator_refuses_to_be_differentiated(torch, draw, register):
    add, leaf, out = register(kernels.add(8)), draw(8, grad=True), draw(8)
    for name, args in {"c": (out, out, leaf * 2), "a": (leaf, out, out)}.items():
        with pytest.raises(pytile.ArgumentError, match=f"`{name}` requires grad"):
            add(*args)
    loss = (leaf * out).sum()
    with torch.no_grad():
        add(leaf, leaf, out)
    assert torch.equal(out, leaf * 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_forward_mode_is_refused(torch, draw, register):
    operator, add, forward = register(cube, cube_backward), register(kernels.add(8)), torch.autograd.forward_ad
    x, row = draw(3, 5), draw(8)
    for attempt in [
        lambda: torch.func.jvp(operator, (x,), (x,)),
        lambda: torch.func.jacfwd(lambda x: operator(x) + x)(x),
        lambda: torch.func.jvp(torch.vmap(operator), (x[None],), (x[None],)),
        lambda: torch.func.jvp(lambda a: torch.func.jvp(lambda b: operator(a) * b, (x,), (x,))[1], (x,), (x,)),
    ]:
        with pytest.raises(pytile.ArgumentError, match="`x` has a tangent"):
            attempt()
    with forward.dual_level():
        torch.testing.assert_close(operator(x), x**3)
        with pytest.raises(pytile.ArgumentError, match="`x` has a tangent"):
            operator(forward.make_dual(x, x))
        with pytest.raises(pytile.ArgumentError, match="`c` has a tangent"):
            add(row, row, forward.make_dual(row.clone(), row))


@pytest.mark.parametrize("backward", [cube_backward, lambda dy, x, scale: cube_backward(dy.contiguous(), x, scale)])
def test_a_backward_kernel_refuses_a_second_derivative(torch, draw, register, backward):
    x = draw(3, 5, grad=True)
    (first,) = torch.autograd.grad((register(cube, backward)(x) + x * x).sum(), x, create_graph=True)
    torch.testing.assert_close(first, 3 * x * x + 2 * x)
    with pytest.raises(RuntimeError, match="no autograd formula|called directly"):
        first.sum().backward()


def test_an_autotuned_function_keeps_its_tunables(torch, draw, register, compiled):
    operator = register(pytile.autotune(configs=[{"block": 7}, {"block": 64}], warmup=1, rep=1)(cube), cube_backward)
    assert schema(operator) == "(Tensor x, float scale=1., Tensor? bias=None) -> Tensor"
    x = draw(3, 5, grad=True)
    compiled(lambda x: operator(x, 2.0))(x).sum().backward()
    torch.testing.assert_close(x.grad, 6 * x * x)


def test_a_call_is_held_to_the_schema(draw, register):
    total, x = draw(8), draw(8)
    with pytest.raises(pytile.ArgumentError, match="writes to `x`.*`example`"):
        register(accumulate)(total, x, True)
    assert x.all()
    register(accumulate, example=(total, x, True))(total, x, True)
    assert not x.any()


def test_an_example_tells_what_cannot_be_guessed(torch, draw, register):
    @pytile.kernel
    def head(x, count):
        assert x.shape == (3, 7)
        y = T.empty((count,), x.dtype)
        with T.Kernel(1):
            T.copy(x[0, :count], y)
        return y

    with pytest.raises(pytile.CompileError, match="example="):
        register(head)
    x = draw(3, 7)
    assert torch.equal(register(head, example=(x, 2))(x, 4), x[0, :4])


def test_meta_tensors_are_checked_and_give_shapes(interpret, torch, register):
    operator = register(pytile.compile(kernels.add(T.dynamic("n")), out_idx=2))
    x = torch.empty(9, device="meta")
    assert operator(x, x).shape == (9,)
    for bad in (x[1:], x.int(), x[None]):
        with pytest.raises(pytile.ArgumentError, match="`b` must have"):
            operator(x, bad)


def test_a_name_can_be_registered_again(interpret, torch):
    x = torch.ones(8)
    for kernel in (kernels.add(8), kernels.add(8, block=4)):
        pytile.torch.custom_op("tests::again", kernel)
        torch.ops.tests.again(x, x, x)
    pytile.torch.custom_op("tests::again", pytile.fuse(lambda a: a + 1), lambda dy: dy)
    assert torch.ops.tests.again(x.requires_grad_()).tolist() == [5] * 8


def test_what_cannot_be_registered(interpret, torch, register):
    @pytile.kernel
    def factory(n):
        return kernels.add(n)

    for args, message in [
        ((len,), "takes a pytile kernel"),
        ((factory,), "call it"),
        ((pytile.compile(kernels.store_scalar("int8"), out_idx=1),), "takes no tensor"),
        ((pytile.fuse(lambda *xs: sum(xs)),), "fixed list"),
        ((accumulate, lambda dy: dy), "writes to its arguments"),
        ((cube, lambda ctx, dy: dy), "takes 1 gradient, and then any of x, scale, bias, block, output.*not `dy`"),
        ((cube, 3), "must be a kernel or a function"),
    ]:
        with pytest.raises(pytile.CompileError, match=message):
            register(*args)
    with pytest.raises(pytile.CompileError, match="namespace::name"):
        pytile.torch.custom_op("cube", cube)


@pytile.kernel
def paired_rows(x, y):
    out = T.empty((T.ceildiv(x.shape[0], 2), x.shape[1]), x.dtype)
    with T.Kernel(out.shape[0]) as row:
        out[row, :] = x[2 * row, :] + y[2 * row, :]
    return out


@pytest.mark.parametrize("is_fusion", [False, True])
def test_an_unannotated_count_stays_symbolic(torch, draw, register, is_fusion):
    kernel = pytile.fuse(lambda x, y: x + y) if is_fusion else paired_rows
    operator, graphs = register(kernel, example=(draw(4, 8), draw(4, 8))), []
    torch.compiler.reset()
    function = torch.compile(
        lambda x, y: operator(x, y) * 2, fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    for n in (4, 7, 12, 9, 30):
        x, y = draw(n, 8), draw(n, 8)
        assert torch.equal(function(x, y), (x + y)[:: 2 - is_fusion] * 2)
    assert len(graphs) == 2


def test_a_shape_that_python_hides_gets_a_graph_for_each_count(torch, draw, register, compiled):
    @pytile.kernel
    def padded(x):
        y = T.empty((2 ** math.ceil(math.log2(x.shape[0])),), x.dtype)
        with T.Kernel(y.shape[0], threads=1) as at:
            y[at] = x[at]
        return y

    operator = register(padded, example=(draw(5),))
    function = compiled(lambda x: operator(x).shape[0] + x, dynamic=True)
    for n, length in (5, 8), (6, 8), (11, 16):
        assert torch.equal(function(x := draw(n)), length + x)
