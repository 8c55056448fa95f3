"""TileLang's decorators for classes that help a kernel, and the classes that it offers."""

from __future__ import annotations

import dis
import importlib
from types import FunctionType
from typing import Any, TypeVar

import pytile.language as T
from pytile.compat._targets import get_num_sms
from pytile.frontend.builder import active
from pytile.frontend.imported import nested_code
from pytile.frontend.values import static_int
from pytile.language._launch import thread_number

__all__ = ["KernelLaunchFrame", "PersistentTileScheduler", "inline", "meta_class"]

C = TypeVar("C", bound=type)
inline = T.macro


def _assigns_an_item(function: FunctionType) -> bool:
    return any(dis.opmap["STORE_SUBSCR"] in code.co_code[::2] for code in nested_code(function.__code__))


def meta_class(cls: C) -> C:
    """Make a macro of each method that stores, as `self.count[0] = 0` does. The others stay plain Python."""
    for name, member in list(vars(cls).items()):
        if isinstance(member, FunctionType) and not name.startswith("__") and _assigns_an_item(member):
            setattr(cls, name, T.macro(member))
    return cls


class PersistentTileScheduler(T.PersistentTileScheduler):
    """As pytile's own, but by default there is a worker for each SM or cluster of them, whatever the grid is."""

    def __init__(
        self,
        num_m_tiles: object,
        num_n_tiles: object,
        num_workers: object = None,
        swizzle_size: int = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        if num_workers is None:
            num_workers = get_num_sms() // static_int(cluster_size, "cluster_size", least=1)
        super().__init__(
            num_m_tiles, num_n_tiles, num_workers, swizzle_size, column_major, cluster_size, stateful, name
        )


class KernelLaunchFrame:
    """The `T.Kernel` that is being traced. Its `get_...` methods are the functions of `T` with those names."""

    @classmethod
    def Current(cls) -> KernelLaunchFrame | None:
        return cls() if active.builder and active.builder.launch else None

    def get_num_threads(self) -> int:
        return thread_number("the number of threads")[1]

    num_threads = property(get_num_threads)
    blocks = property(lambda self: list(T.get_block_bindings()))
    threads = property(lambda self: list(T.get_thread_bindings()))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("get_"):
            raise AttributeError(name)
        return getattr(importlib.import_module("tilelang.language"), name)
