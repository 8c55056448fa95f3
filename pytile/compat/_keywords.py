"""Take TileLang's keywords to pytile's functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from pytile.api.pass_configs import PassConfigKey
from pytile.language._arguments import hints


def accepting(function: Callable[..., Any], idle: str = "", **renamed: str) -> Callable[..., Any]:
    """`function`, which also takes TileLang's names for its parameters, and keywords that change only speed there."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        hints(options.get("annotations"))
        return function(*args, **{renamed.get(k, k): value for k, value in options.items() if k not in idle.split()})

    return call


def with_barriers(options: Any) -> Any:
    """A program that does without barriers counts on TileLang's choice of which thread touches what."""
    configs = options.get("pass_configs") if isinstance(options, Mapping) else None
    if not isinstance(configs, Mapping):
        return options
    kept = {key: value for key, value in configs.items() if key != PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC}
    return {**options, "pass_configs": kept}
