"""TileLang's bare T.sync_threads() joins the roles, where each has one."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import run

import pytile
import pytile.language as T
from pytile.language._barriers import sync_roles

X = np.arange(128, dtype="int32")


@T.macro
def consume(tile, y, rounds):
    for _ in range(rounds):
        sync_roles()
        for i in T.Parallel(128):
            y[i] += tile[127 - i]
        sync_roles()


@T.macro
def produce(tile, rounds):
    for k in range(rounds):
        for i in T.Parallel(128):
            tile[i] = i + k
        sync_roles()
        sync_roles()


@pytest.mark.parametrize("by_branches", [False, True])
def test_roles_meet_in_their_loops(backend, by_branches):
    @T.prim_func
    def main(rounds: T.Tensor((1,), "int32"), y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256 if by_branches else 384):
            tile = T.alloc_shared((128,), "int32")
            if not by_branches:
                with T.ws(0):
                    consume(tile, y, rounds[0])
                with T.ws(1):
                    produce(tile, rounds[0])
            elif T.get_thread_binding() < 128:
                consume(tile, y, rounds[0])
            else:
                produce(tile, rounds[0])

    assert_array_equal(run(main, X[3:4], 0 * X), 3 * X[::-1] + 3)


def test_one_role_alone_waits_for_its_own_threads(backend):
    @T.prim_func
    def main(y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256):
            with T.ws(0):
                T.fill(y[0:64], 1)
                sync_roles()
            with T.ws(1):
                T.fill(y[64:128], 2)

    assert_array_equal(run(main, X), X // 64 + 1)


def test_roles_that_may_come_unequally_often_are_refused():
    def main(rounds: T.int32, y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((128,), "int32")
            with T.ws(0):
                consume(tile, y, rounds)
            with T.ws(1):
                produce(tile, rounds + 1)

    with pytest.raises(pytile.CompileError, match="equally often.*arrive_count") as error:
        T.prim_func(main)
    assert "sync_roles()" in error.value.loc.text


def test_branches_that_cannot_be_roles_are_refused():
    def main(y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((128,), "int32")
            if T.get_thread_binding() < 20:
                consume(tile, y, 1)
            else:
                produce(tile, 1)

    with pytest.raises(pytile.CompileError, match="whole neighbouring warps"):
        T.prim_func(main)
