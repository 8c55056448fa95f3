"""`autotune` tries a kernel's configurations, and keeps the fastest of those that are right."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pytile.api.jit import JITFunction
from pytile.autotuner._search import Settings, Trial
from pytile.autotuner._tuned import INPUTS, Configs, TunedFunction, Vary, marks_of
from pytile.errors import CompileError
from pytile.profiler import TensorSupplyType, _bench
from pytile.support.tracebacks import entry_point
from pytile.testing._tolerances import Asked

__all__ = ["Trial", "autotune", "get_autotune_inputs", "set_autotune_inputs"]


@entry_point
def autotune(
    configs: Configs | None = None,
    *,
    vary: Iterable[str] | Mapping[str, Iterable[Any] | None] | None = None,
    budget: float = 12,
    warmup: int = 25,
    rep: int = 100,
    timeout: float | None = 100,
    ref_prog: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_mismatched_ratio: float | None = None,
    manual_check_prog: Callable[..., Any] | None = None,
    skip_check: bool = False,
    supply_type: TensorSupplyType = TensorSupplyType.Auto,
    supply_prog: Callable[..., Any] | None = None,
    cache_input_tensors: bool = True,
    do_not_specialize: Iterable[str] | None = None,
    early_stop: bool = True,
    early_stop_factor: float = 2.0,
    backend: _bench.Backend = "event",
    progress: bool = True,
) -> Callable[[JITFunction], TunedFunction]:
    """Choose static arguments by trying them. It goes above `@pytile.kernel`, in either style.

    The first call with given shapes and static arguments tunes, unless it passes a tunable argument itself.

    Args:
        configs: Dicts of static arguments, or a function of the call's arguments that returns them.
            The key "pass_configs" tunes the compiler's switches.
        vary: In place of `configs`, the names of static arguments whose values the tuner searches for, starting from
            their defaults. A dict gives the values that each may take, or None to leave them to the tuner.
        budget: Seconds that such a search may take.
        warmup: Runs of each configuration before it is timed.
        rep: Timed runs of each configuration, whose median counts.
        timeout: Seconds that one configuration's runs may take. A slow one gets fewer. 0 or None is no limit.
        ref_prog: Gives the right results for the kernel's run-time arguments. Configurations that differ are skipped.
            Without it, they are checked against each other.
        rtol: With `atol` and `max_mismatched_ratio`, as in `Profiler.assert_allclose`.
        manual_check_prog: Replaces that comparison: it gets both lists of outputs, and raises AssertionError.
        skip_check: Check nothing, and only time `ref_prog`.
        supply_type: What random inputs hold, where a call has no inputs of its own.
        supply_prog: Makes the inputs, from a list of the parameters, each with a `name`, `shape` and `dtype`.
        cache_input_tensors: Has no effect: inputs are always shared, and put back after each run.
        do_not_specialize: Parameters whose values or shapes do not call for tuning again. The winner is still
            checked once for each, and where it fails, those are tuned for themselves.
        early_stop: Give only three runs to a configuration that takes `early_stop_factor` times the best so far.
        backend: The clock, as in `pytile.profiler.do_bench`.
        progress: Show a bar.
    """
    if isinstance(configs, JITFunction) or (configs is None) == (vary is None):
        raise CompileError(
            "autotune needs configurations or arguments to vary, and not both: "
            "write @pytile.autotune(configs=[...]) or @pytile.autotune(vary=[...])"
        )
    marked = None if vary is None else _marked(vary)
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not 0 < float(budget) < math.inf:
        raise ValueError(f"budget must be a positive number of seconds, not {budget!r}")
    _bench.check_backend(backend)
    timeout = math.inf if timeout is None or timeout == 0 else timeout
    limits = dict(warmup=(warmup, 0), rep=(rep, 1), timeout=(timeout, 0), early_stop_factor=(early_stop_factor, 1))
    for name, (value, least) in limits.items():
        if not isinstance(value, numbers.Real) or not float(value) >= least:
            raise ValueError(f"{name} must be {least} or more, not {value!r}")
    for name, function in dict(ref_prog=ref_prog, manual_check_prog=manual_check_prog, supply_prog=supply_prog).items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    if manual_check_prog and not ref_prog:
        raise ValueError("manual_check_prog needs a ref_prog, whose results it is given")
    settings = Settings(
        warmup=int(warmup),
        rep=int(rep),
        timeout=timeout,
        reference=ref_prog,
        check=manual_check_prog,
        skip_check=skip_check,
        tolerances=Asked.checked(rtol, atol, max_mismatched_ratio),
        give_up_factor=early_stop_factor if early_stop else math.inf,
        clock=backend,
        progress=progress,
    )
    unkeyed = [do_not_specialize] if isinstance(do_not_specialize, str) else list(do_not_specialize or ())

    @entry_point
    def decorate(function: JITFunction) -> TunedFunction:
        if not isinstance(function, JITFunction):
            raise CompileError(f"autotune goes above @pytile.kernel on a function, and cannot take {function!r}")
        choices: Any = marks_of(function, marked, float(budget)) if marked else configs
        return TunedFunction(function, choices, settings, supply_prog or supply_type, unkeyed)

    return decorate


def _marked(vary: Any) -> Vary:
    names = [vary] if isinstance(vary, str) else list(vary) if isinstance(vary, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"vary must name one or more arguments, in a list or as the keys of a dict, not {vary!r}")
    marked: Vary = dict.fromkeys(names)
    for name, values in vary.items() if isinstance(vary, Mapping) else ():
        if values is not None:
            is_list = isinstance(values, Iterable) and not isinstance(values, (str, Mapping))
            marked[name] = tuple(values) if is_list else ()
            if not marked[name]:
                raise TypeError(f"vary must give `{name}` a list of one or more values, or None, not {values!r}")
            if isinstance(values, (set, frozenset)):  # whose order may differ in the next process
                marked[name] = tuple(sorted(values, key=repr))
    return marked


@contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Inside this block, tune on these run-time arguments, given one by one or as a list. They are left unchanged."""
    token = INPUTS.set(list(inputs[0] if len(inputs) == 1 and isinstance(inputs[0], (list, tuple)) else inputs))
    try:
        yield
    finally:
        INPUTS.reset(token)


def get_autotune_inputs() -> list[Any] | None:
    """What the innermost `set_autotune_inputs` was given."""
    return INPUTS.get()


def __dir__() -> list[str]:
    return __all__
