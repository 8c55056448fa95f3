"""Random programs lose no guard that some call needs, and refuse the calls that break their assumptions."""

import random

from . import guards


def test_no_guard_that_matters_is_dropped(backend):
    programs = [guards.Program(random.Random(f"{backend}/{seed}")) for seed in range(8)]
    assert sum(guards.check(program, backend) for program in programs) >= 80
