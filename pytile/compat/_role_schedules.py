"""TileLang's description of how to split a sequential kernel into warp roles.

The kernel means the same without it, and pytile adds a producer warp by itself, so these only hold their arguments.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from pytile.errors import CompileError
from pytile.frontend.builder import current
from pytile.frontend.values import describe

# fmt: off
__all__ = [
    "WSID", "WSOpRef", "WSPipeline", "WSRole", "WSSchedule", "WSScope", "WSSync", "annotate_ws_pipeline_depth",
    "annotate_ws_schedule", "ws_op",
]
# fmt: on

WSID = "tl.ws_op_id"


class WSRole(NamedTuple):
    name: str
    warps_lo: int
    warps_hi: int
    max_nreg: int = 0


class WSPipeline(NamedTuple):
    name: str
    buffers: Sequence[object]
    depth: int


class WSOpRef(NamedTuple):
    id: str


@dataclass(frozen=True)
class WSSync:
    pipeline: str
    stage: int = 0

    @classmethod
    def producer_acquire(cls, pipeline: str, stage: int = 0) -> WSSync:
        return cls(pipeline, stage)

    producer_commit = consumer_wait = consumer_release = producer_acquire


@dataclass(frozen=True)
class WSScope:
    ROOT: ClassVar[str] = "tl.ws_scope_root"
    id: str
    bodies: Mapping[str, Sequence[object]]


class WSSchedule(NamedTuple):
    num_warps: int
    roles: Sequence[WSRole]
    pipelines: Sequence[WSPipeline]
    scopes: Sequence[WSScope]


def annotate_ws_schedule(schedule: WSSchedule) -> None:
    current("T.annotate_ws_schedule").on_device("T.annotate_ws_schedule")
    if not isinstance(schedule, WSSchedule):
        raise CompileError(f"T.annotate_ws_schedule takes a T.WSSchedule, not {describe(schedule)}")


def annotate_ws_pipeline_depth(depth_map: Mapping[object, int]) -> None:
    current("T.annotate_ws_pipeline_depth").on_device("T.annotate_ws_pipeline_depth")


def ws_op(op_id: str) -> contextlib.nullcontext[None]:
    """Gives the statements inside a name, for the schedule."""
    return contextlib.nullcontext()
