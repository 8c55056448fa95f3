"""A seeded sample of the kernels whose sizes change."""

import random

from . import shapes


def test_sizes_that_are_read_at_launch_change_nothing():
    programs = (shapes.program(random.Random(number).randint, most=30) for number in range(4))
    assert set().union(*(shapes.check(each.source, "interpret") for each in programs)) == {"size-read", "size-constant"}
