"""A kernel's wishes about its registers, its occupancy and its schedules."""

from typing import NamedTuple

from pytile.core.expr import Buffer
from pytile.errors import Loc


class Slot(NamedTuple):
    """In each step a loop's statements run by their `order`, each for the trip that lies `stage` steps back."""

    stage: int
    order: int


class Hints(NamedTuple):
    """What a kernel asks for that changes only its speed. A count of 0 leaves that choice to the compiler."""

    min_blocks_per_sm: int = 0
    producer_registers: int = 0
    consumer_registers: int = 0
    moves_registers: bool = True  # between warp roles, where the program does not do that itself
    unrestricted: tuple[Buffer, ...] = ()  # the tensors that get no `__restrict__`
    unchecked: tuple[Loc | None, ...] = ()  # the assumptions that no call can check, on which nothing relies
    schedules: tuple[tuple[Loc, tuple[tuple[Loc, Slot], ...]], ...] = ()  # of loops, each by its statements' places
    typical: tuple[tuple[str, int], ...] = ()  # inferred sizes by name, at the values to choose for; 0 is endless
