"""TileLang's builder for a search, over `pytile.autotune`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import pytile
from pytile.api.jit import JITFunction
from pytile.compat._host import jit
from pytile.compat._keywords import with_barriers
from pytile.support.tracebacks import entry_point

# These say how TileLang spreads a search over processes and GPUs.
_SCHEDULING = "use_pipeline enable_grouped_compile group_compile_size benchmark_devices benchmark_multi_gpu".split()


@entry_point
def autotune(configs: Any, **options: Any) -> Any:
    """`pytile.autotune`. As under `jit`, no configuration does without the automatic barriers."""

    def kept(given: Any) -> Any:
        return [with_barriers(config) for config in given] if isinstance(given, Iterable) else given

    if isinstance(configs, JITFunction) or not callable(configs):
        return pytile.autotune(kept(configs), **options)
    return pytile.autotune(functools.wraps(configs)(lambda *args, **kwargs: kept(configs(*args, **kwargs))), **options)


class AutotuneResult(NamedTuple):
    kernel: pytile.JITKernel
    config: dict[str, Any] | None
    latency: float | None
    ref_latency: float | None


class AutoTuner:
    """`AutoTuner.from_kernel(function, configs).set_compile_args(...).set_profile_args(...).run()`."""

    def __init__(self, fn: Callable[..., Any], configs: Any) -> None:
        self._function, self._configs = fn, configs
        self._compile_args: dict[str, Any] = {}
        self._profile_args: dict[str, Any] = {}

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: object) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(self, **options: object) -> AutoTuner:
        self._compile_args = options
        return self

    def set_profile_args(self, **options: object) -> AutoTuner:
        self._profile_args = options
        return self

    def run(self, warmup: int = 25, rep: int = 100, timeout: int = 30, **options: Any) -> AutotuneResult:
        options = {name: value for name, value in options.items() if name not in _SCHEDULING}
        settings = {**self._profile_args, "warmup": warmup, "rep": rep, "timeout": timeout, **options}
        tuned = autotune(self._configs, **settings)(jit(self._function, **self._compile_args))
        kernel = tuned.compile()
        return AutotuneResult(kernel, kernel.config, kernel.latency, kernel.ref_latency)
