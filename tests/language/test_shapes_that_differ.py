"""A tile operation on different shapes is refused, unless a written bound or the edge of a tensor explains them."""

import numpy as np
import pytest
from support import call, ints, poison

import pytile
import pytile.language as T


@pytile.kernel
def apply(x, y, operation):
    with T.Kernel(1):
        operation(x, y)


def through(*shape):
    def operation(x, y):
        tile = T.alloc_shared(shape, x.dtype)
        T.copy(x, tile)
        T.copy(tile, y)

    return operation


@pytest.mark.parametrize(
    "operation, source, dest",
    [
        (T.copy, (2, 4), (4, 2)),
        (T.copy, (8,), (4,)),
        (T.copy, (4,), (8,)),
        (T.copy, (1, 4), (4, 4)),
        (T.transpose, (2, 4), (2, 4)),
        (T.cumsum, (8,), (4,)),
        (T.reduce_sum, (4, 8), (2,)),
        (lambda x, y: T.atomic_add(y, x), (2, 4), (4, 2)),
        (lambda x, y: T.copy(x[1], y[0, :]), (2, 4), (2, 3)),
        (lambda x, y: T.copy(x[:, ::2], y), (2, 4), (2, 4)),
        (lambda x, y: T.copy(x[0:2, 0:4], y[0:4, 0:2]), (4, 4), (4, 4)),
        (through(4, 2), (2, 4), (4, 2)),
        (through(4, 2), (4, 2), (2, 4)),
        (through(4), (8,), (8,)),
    ],
)
def test_data_would_be_lost_or_made_up(operation, source, dest):
    with pytest.raises(pytile.CompileError, match="differ|does not fit") as caught:
        apply.compile(ints(*source), ints(*dest), operation)
    assert caught.value.loc.file == __file__


def test_an_edge_or_a_written_bound_explains_it(backend):
    x = ints(3, 5)
    np.testing.assert_array_equal(call(apply, x, poison(4, 6), through(4, 8)), np.pad(x, (0, 1)))
    np.testing.assert_array_equal(
        call(apply, x, poison(2, 6), lambda x, y: T.copy(x[0:, 0:], y)), np.pad(x, (0, 1))[:2]
    )


@pytest.mark.parametrize("guarded", [False, True])
def test_dynamic_sizes_are_checked_where_the_copy_runs(backend, guarded):
    @pytile.kernel
    def copy(x, y):
        m, n = T.dynamic("m, n")
        x: T.Tensor((m,), "float32")
        y: T.Tensor((n,), "float32")
        with T.Kernel(1):
            if not guarded or m > 2:
                T.copy(x, y)

    x = ints(5)
    np.testing.assert_array_equal(call(copy, x, poison(5)), x)
    with pytest.raises(pytile.KernelFault, match=r"`x` \(m,\) and `y` \(n,\) differ"):
        copy(x, poison(4))
    if guarded:
        np.testing.assert_array_equal(call(copy, x[:2], poison(5)), poison(5))
