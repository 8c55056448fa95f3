"""Rows that a cluster shares give what one block would."""

import os
import random

import pytest

from . import case, rows


@pytest.mark.parametrize("seed", range(12 * int(os.environ.get("PYTILE_FUZZ_SCALE", "1"))))
def test_a_cluster_agrees_with_the_interpreter(hopper, backend, seed):
    if backend == "interpret":
        pytest.skip("the interpreter is the reference")
    case.check(rows.program(random.Random(seed).randint).source, backend)
