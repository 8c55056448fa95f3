"""Random programs with warp roles and branches on the thread's index give what their steps do in order."""

import os
import random

import numpy as np
import pytest
from support import call, ints
from tracing import run_cell

from . import roles


@pytest.mark.parametrize("seed", range(16 * int(os.environ.get("PYTILE_FUZZ_SCALE", "1"))))
def test_steps_act_in_order(backend, request, seed):
    program = roles.program(random.Random(seed))
    if program.waits:
        request.getfixturevalue("hopper")
    x = ints(5, program.size, dtype="int32")
    want = program.expected(x)
    got = call(run_cell(program.source)["main"], x, np.array([roles.TRIPS], "int32"), np.zeros_like(want))
    np.testing.assert_array_equal(got, want, program.source)
