"""The interpreter's turns: the faults of mbarriers that it finds, and the threads that it leaves behind."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tracing import host, indented

import pytile
from pytile.cpu import interpreter, turns


def interpret(body, launch="1, threads=256"):
    """Run a kernel's body, which has three mbarriers, and return `y`."""
    head = f"with T.Kernel({launch}) as b:\n    t = T.get_thread_binding()\n    bars = T.alloc_barrier([128, 256, 1])"
    program = host(f"{head}\n{indented(body, 1)}").program
    values = np.arange(8, dtype="int32"), np.zeros((4, 8), "float32"), np.zeros(8, "int32"), 3
    before = threading.active_count()
    try:
        interpreter.run(program, dict(zip(program.params, values, strict=True)))
    finally:
        assert threading.active_count() == before
    return values[2]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("T.barrier_wait(bars[0], 0) #!", "phase 0 of mbarrier 'bars[0]' has 0 of 128 arrivals"),
        (
            "with T.ws(0):\n    T.barrier_arrive(bars[1])\nwith T.ws(1):\n    T.barrier_wait(bars[1], 0) #!",
            "has 128 of 256 arrivals and can never complete (block 0)",
        ),
        (
            "with T.ws(0):\n    T.barrier_arrive(bars[0])\n    T.barrier_arrive(bars[0])\n"
            "with T.ws(1):\n    T.barrier_wait(bars[0], 0) #!",
            "phase 2 of mbarrier 'bars[0]'",
        ),
        ("T.barrier_arrive(bars[0]) #!", "too many arrivals: 256 threads"),
        ("with T.ws(1):\n    T.barrier_arrive(bars[2]) #!", "lacks only 1 of its 1 (block 0)"),
        ("T.barrier_arrive(bars[n]) #!", "index 3 is out of range for 'bars'"),
        ("T.barrier_wait(bars[n - 4], 1) #!", "index -1 is out of range"),
        ("s = T.alloc_shared((4, 8), 'float32')\nT.tma_copy(m, s, barrier=bars[n]) #!", "index 3 is out of range"),
        ("with T.ws(1):\n    if t < 160:\n        T.sync_threads() #!", "only 32 of the role's 128 threads"),
        ("with T.ws(0): pass\nif t < 128:\n    T.sync_threads() #!\nwith T.ws(1): pass", "never reach this barrier"),
        ("with T.ws(0):\n    T.barrier_wait(bars[0], 0)\nwith T.ws(1):\n    assert n < 0, 'late' #!", "failed: late"),
    ],
)
def test_faults(body, words):
    with pytest.raises(pytile.KernelFault) as caught:
        interpret(body)
    assert words in caught.value.message and caught.value.loc.text.endswith("#!")


def test_a_deadlock_names_every_wait():
    body = """
        with T.ws(0):
            T.barrier_wait(bars[0], 0)
            T.barrier_arrive(bars[1])
        with T.ws(1):
            T.barrier_wait(bars[1], 0)
            T.barrier_arrive(bars[0])
    """
    with pytest.raises(pytile.KernelFault, match=r"deadlock(.|\n)*Also stuck, on line \d+") as caught:
        interpret(body)
    assert "'bars[0]'" in caught.value.message and "'bars[1]'" in caught.value.message


def test_a_rank_outside_the_cluster():
    with pytest.raises(pytile.KernelFault, match=r"cta_id 2 is outside the cluster, which has 2 blocks \(block 2\)"):
        interpret("T.barrier_arrive(bars[1], cta_id=b)", "4, threads=256, cluster_dims=2")


def test_threads_may_arrive_at_different_mbarriers():
    body = """
        if t < 129:
            T.barrier_arrive(bars[t // 128 * 2])
        T.barrier_wait(bars[t % 2 * 2], 0)
        y[0] = 1
    """
    assert interpret(body)[0] == 1


def test_roles_do_not_warn_of_overflow():
    with np.errstate(all="raise"):
        assert_array_equal(interpret("with T.ws(1):\n    y[0] = n * (2**31 - 1)")[0], 2**31 - 3)


def test_an_interruption_stops_a_role_that_is_running(monkeypatch):
    class Interrupting(threading.Semaphore):
        def acquire(self):
            if threading.current_thread() is threading.main_thread() and not super().acquire(timeout=0.05):
                raise KeyboardInterrupt
            return threading.current_thread() is threading.main_thread() or super().acquire()

    monkeypatch.setattr(turns.threading, "Semaphore", Interrupting)
    with pytest.raises(KeyboardInterrupt):
        interpret("with T.ws(1):\n    while y[0] >= 0:\n        y[0] += 1")
