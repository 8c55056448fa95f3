"""Random arithmetic on indices agrees with Python's own, in both variants."""

import random

from . import exact


def test_random_index_arithmetic_is_exact(backend):
    count = 120 if backend == "interpret" else 8  # the others compile each program twice
    ran = sum(exact.check(exact.Program(random.Random(f"{backend}/{seed}"))) for seed in range(count))
    assert ran >= 0.75 * count


def test_random_indices_of_narrow_data_are_exact(backend):
    for seed in range(150 if backend == "interpret" else 4):
        exact.check_narrow_index(random.Random(f"{backend}/{seed}"))
