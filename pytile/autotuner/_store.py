"""Tuning results on disk: one JSON file for each problem. docs/tuning.md describes the format.

Every later release must find and read these files. So a change to what `problem` gives, or to the meaning
of a field, is a new format in a folder of its own; and the old one's reader stays. Format 1 is for a list of
configurations, and format 2 for a space.
"""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import json
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from tokenize import TokenError
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pytile import backends
from pytile.api import dependencies
from pytile.api.jit import JITFunction
from pytile.autotuner._search import Findings, Settings, Trial
from pytile.autotuner._space import Config, Marks, has_ladder, position, samples
from pytile.core.options import Options
from pytile.errors import ArgumentError
from pytile.runtime import arrays
from pytile.support import cache

_DEFAULT = "0.01"  # how the format spells a tolerance that is left to its default
_DEEPEST = 8  # containers inside containers, which may be a cycle

Problem = dict[str, Any]


def directory() -> Path | None:
    """It lies beside the compiled code, where that cache's eviction never looks."""
    if chosen := os.environ.get("PYTILE_TUNING_DIR"):
        return Path(os.path.expanduser(chosen))
    root = cache.directory()
    return root and root / "tuning"


def problem(
    function: JITFunction,
    arguments: Mapping[str, object],
    inputs: Sequence[object],
    supply: object,
    configs: Sequence[Config] | Marks,
    backend: backends.Backend,
    settings: Settings,
) -> Problem:
    """All that a search's result depends on, in words that are the same in every process."""
    checks = () if settings.skip_check or not settings.reference else (settings.reference, settings.check)
    statics = tuple(value for value in arguments.values() if not arrays.library_of(value))
    options = dataclasses.asdict(function._options).items() - dataclasses.asdict(Options()).items()
    gpu, choices = backend.device, tuple(tuple(config.values()) for config in samples(configs))
    if isinstance(configs, Marks):
        choices += tuple(configs.listed.values())
        vary = [
            [name, _text(first), [*map(_text, configs.listed.get(name, ()))]] for name, first in configs.start.items()
        ]
        searched: Problem = {"vary": vary, "budget": configs.budget}
    else:
        searched = {"configs": [{name: _text(value) for name, value in each.items()} for each in samples(configs)]}
    return {
        "kernel": function._front.name,
        "source": _digest(function._function, (statics, choices, checks, supply)),
        "arguments": {name: _text(value) for name, value in arguments.items()},
        "inputs": [_text(value) for value in inputs if arrays.library_of(value)],
        "gpu": f"{gpu.name}, {gpu.sm_count} multiprocessors" if gpu else backend.name,
        "arch": (function._target or backend.target).arch,
        "options": dict(sorted(option for option in options if option[0] != "stated")),
        "tolerances": [_DEFAULT if x is None else repr(float(x)) for x in settings.tolerances if checks],
        **searched,
    }


def check_of(settings: Settings) -> str | None:
    """The check that a winner has to pass, in words; None if there is none."""
    if settings.skip_check:
        return None
    against = "the other configurations" if not settings.reference else "manual" if settings.check else "the reference"
    given = (f"{name}={float(x)!r}" for name, x in settings.tolerances._asdict().items() if x is not None)
    return ", ".join([against, *given])


def load(problem: Problem, configs: Sequence[Config] | Marks) -> tuple[Findings | None, object]:
    """What an earlier search found, and the check that its winner passed; None if there is no sound record of one."""
    path = _path(problem)
    if path is None or os.environ.get("PYTILE_RETUNE", "0") not in ("", "0"):
        return None, None
    try:
        record = json.loads(path.read_bytes())
        if isinstance(configs, Marks):
            configs = [_config(configs, row["values"]) for row in record["trials"]]
        rows = zip(configs, record["trials"], strict=True)
        trials = tuple(Trial(config, _time(row["latency"]), str(row["reason"])) for config, row in rows)
        best = record["best"]
        is_sound = type(best) is int and best >= 0 and trials[best].latency is not None
        if record["format"] == _format(problem) and record["problem"] == problem and is_sound:
            return Findings(best, trials, _time(record["ref_latency"])), record.get("checked")
    except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
        pass
    return None, None


def save(problem: Problem, configs: Sequence[Config] | Marks, findings: Findings, checked: str | None) -> None:
    if (path := _path(problem)) is None:
        return
    rows: list[dict[str, object]] = [{"latency": trial.latency, "reason": trial.reason} for trial in findings.trials]
    if isinstance(configs, Marks):
        rows = [{"values": _values(configs, trial.config), **row} for trial, row in zip(findings.trials, rows)]
    record = {
        "format": _format(problem),
        "problem": problem,
        "best": findings.best,
        "checked": checked,
        "ref_latency": findings.ref_latency,
        "trials": rows,
    }
    try:
        cache.write(path, json.dumps(record, indent=1).encode() + b"\n")
    except OSError as error:
        logging.getLogger("pytile").warning("pytile: the tuning of %s cannot be kept: %s", problem["kernel"], error)


def _format(problem: Problem) -> int:
    return 1 if "configs" in problem else 2


def _values(marks: Marks, config: Config) -> list[object]:
    """A value that the user listed may be any object, so its position stands for it."""
    return [position(marks.listed[name], value) if name in marks.listed else value for name, value in config.items()]


def _config(marks: Marks, values: Sequence[Any]) -> Config:
    config = {}
    for (name, first), value in zip(marks.start.items(), values, strict=True):
        if not has_ladder(value) or type(value) is not (int if name in marks.listed else type(first)):
            raise ValueError(value)
        config[name] = marks.listed[name][value] if name in marks.listed else value
    return config


def _path(problem: Problem) -> Path | None:
    key = hashlib.sha256(json.dumps(problem, sort_keys=True).encode()).hexdigest()
    name, folder = re.sub(r"\W", "_", problem["kernel"], flags=re.ASCII)[:64], directory()
    return folder and folder / f"v{_format(problem)}" / f"{name}-{key[:32]}.json"


def _time(value: Any) -> float | None:
    if value is not None and not (type(value) in (int, float) and 0 <= value < math.inf):
        raise ValueError(value)
    return value and float(value)


def _digest(function: FunctionType, others: tuple[object, ...]) -> str:
    """Of the function's text, and of the helpers, macros and values that it and the others read."""
    state = [(name.rpartition(".")[2], value) for name, value in dependencies.state(function, others)]
    texts = {f"{name if name.isidentifier() else ''} = {_text(value)}" for name, value in state}
    return hashlib.sha256(json.dumps(sorted(texts)).encode()).hexdigest()


def _text(value: Any, depth: int = 0) -> str:
    if isinstance(value, CodeType):
        return _source(value)
    if isinstance(value, (type, ModuleType, FunctionType)):
        return value.__name__
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if depth < _DEEPEST and isinstance(value, Mapping):
        return _text(tuple(value.items()), depth)
    if isinstance(value, (tuple, list, set, frozenset, Mapping)):
        items = [_text(item, depth + 1) for item in value] if depth < _DEEPEST else []
        return f"[{', '.join(items if isinstance(value, (tuple, list)) else sorted(items))}]"
    if arrays.library_of(value):
        try:
            array = arrays.describe(value, "")
            return f"{array.dtype} {list(array.shape)} strides {list(array.strides)}"
        except ArgumentError:  # an array that no kernel takes, which a reference may still read
            return type(value).__name__
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _source(code: CodeType) -> str:
    """A function's text, without its decorators."""
    try:
        text = inspect.getsource(code)
    except (OSError, SyntaxError, TokenError):
        return _text((code.co_code, code.co_names, code.co_consts))
    start = re.search(rf"\bdef\s+{re.escape(code.co_name)}\b", text)
    return text[start.start() if start else 0 :].strip()
