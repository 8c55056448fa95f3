"""A fusion shares its compilations among extents that vary."""

import pytest
from numpy.testing import assert_array_equal
from support import ints

import pytile


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, bias: x * x + bias, lambda n: [(n, 24), (24,)]),
        (lambda x, scale: x * scale, lambda n: [(2, n, 8), (2, 1, 8)]),
        (lambda x, scale: x * scale, lambda n: [(3, 2 * n + 1), (3, 1)]),
        (lambda x: x.T + 1, lambda n: [(400 + 4 * n, 32)]),
    ],
    ids=["rows", "middle", "columns", "transpose"],
)
def test_later_counts_compile_nothing(backend, function, shapes):
    fused, codes = pytile.fuse(function), set()
    fused.compile(*(ints(*shape) for shape in shapes(9)))
    for n in (5, 24, 131):  # the second is also another extent
        arrays = [ints(*shape) for shape in shapes(n)]
        assert_array_equal(fused(*arrays), function(*arrays))
        codes.add(fused.compile(*arrays).get_kernel_source())
    assert len(codes) == 1


def test_gradients_share_theirs(interpret, torch):
    fused = pytile.fuse(lambda x: x * x)
    for n in range(2, 7):
        x = torch.tensor(ints(n, 3), requires_grad=True)
        fused(x).sum().backward()
        assert torch.equal(x.grad, 2 * x)
    histories = fused._family._histories.values()
    assert [[len(versions.made) for _, versions in each._templates] for each in histories] == [[1], [1]]
