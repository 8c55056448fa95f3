"""An operator's schema, from a kernel's signature and its program.

torch wants the schema before the first call, and a decorated function has no program until it has
arguments. So it is traced with made-up ones, and every real program is then held to the outcome.
"""

from __future__ import annotations

import inspect
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError, CompileError
from pytile.frontend import TensorSpec
from pytile.irtools import visit
from pytile.irtools.addresses import outside
from pytile.runtime import binding
from pytile.runtime.library import dense_strides, dtype_of
from pytile.torch._kernels import Kernel

_EMPTY = inspect.Parameter.empty
_STAND_INS = {"int": 64, "float": 1.0, "bool": False}  # for a static argument with no default
_EXTENTS, _RANKS, _DTYPES = (128, 1024, 8), (2, 1, 3, 4), (dtypes.float32, dtypes.float16, dtypes.int32)
_MOST_MIXTURES = 64  # of ranks


class Parameter(NamedTuple):
    """`kind` is a type of torch's schemas. A tensor whose default is None is optional."""

    name: str
    kind: str
    default: Any


@dataclass
class Schema:
    """`dense` names the tensors that are declared contiguous, and only read."""

    name: str
    parameters: list[Parameter]
    written: list[str]
    dense: list[str]
    results: int

    def __str__(self) -> str:
        texts, may_default = [], True
        for at, (name, kind, default) in reversed(list(enumerate(self.parameters))):
            literal = _literal(default) if may_default else None
            may_default = literal is not None
            alias, optional = f"(a{at}!)" * (name in self.written), "?" * (literal == "None" or default is None)
            texts.append(f"{kind}{alias}{optional} {name}{f'={literal}' if literal else ''}")
        returns = "Tensor" if self.results == 1 else f"({', '.join(['Tensor'] * self.results)})"
        return f"({', '.join(reversed(texts))}) -> {returns}"

    def bind(self, args: Sequence[Any]) -> dict[str, Any]:
        """The kernel's arguments. The dispatcher leaves out those at the end that equal their defaults."""
        arguments = {}
        for (name, kind, default), value in itertools.zip_longest(self.parameters, args):
            if value is None:
                value = None if default is _EMPTY else default
            elif kind == "ScalarType":
                value = dtype_of(value, name)
            arguments[name] = tuple(value) if isinstance(value, list) else value
        return arguments

    def pack(self, results: Sequence[Any]) -> Any:
        return tuple(results) if len(results) > 1 else results[0] if results else None

    def check(self, program: ir.Program) -> None:
        """Refuse a program that does what the schema does not tell torch."""
        extra = [f"writes to `{name}`" for name in _written(program) if name not in self.written]
        if len(program.results) != self.results:
            extra.append(f"has {len(program.results)} results")
        if extra:
            raise ArgumentError(
                f"with these arguments {self.name} {extra[0]}, but its operator is {self}; "
                "register another operator, with `example` set to such arguments"
            )


def derive(kernel: Kernel, example: Sequence[object] | None) -> Schema:
    try:
        given = {} if example is None else kernel.signature.bind(*example).arguments
    except TypeError as error:
        raise ArgumentError(f"`example` must be the arguments of one call of {kernel.name}: {error}") from None
    kinds = {name: _kind(kernel, each, given.get(name, _EMPTY)) for name, each in kernel.signature.parameters.items()}
    parameters = [
        Parameter(name, kind, kernel.signature.parameters[name].default) for name, kind in kinds.items() if kind
    ]
    if "Tensor" not in kinds.values():
        raise CompileError(f"{kernel.name} takes no tensor, so torch could not tell on which device to run it")
    if example is None:
        program = _sketch(kernel, parameters)
    else:
        defaults = {name: default for name, _, default in parameters if default is not _EMPTY}
        program = kernel.trace({**defaults, **{name: spec_of(value, name) for name, value in given.items()}})
    written, used = _written(program), {access.buffer.storage for access in visit.accesses(program.body)}
    declared = [each for each in program.params if isinstance(each, ir.Buffer) and each.name in kernel.typed]
    dense = [each.name for each in declared if binding.is_dense(each) and each.name not in written]
    unused = {each.name for each in declared if each not in used and each not in program.results}
    nothing = {name for name, value in given.items() if value is None}
    parameters = [
        each._replace(default=None) if each.name in unused | nothing and each.default is _EMPTY else each
        for each in parameters
    ]
    return Schema(kernel.name, parameters, written, dense, len(program.results))


def spec_of(value: Any, name: str) -> Any:
    """An argument as a trace takes it. A symbolic size stands for its present value, and adds no guard."""
    if not isinstance(value, torch.Tensor):
        return value
    return TensorSpec(tuple(map(_hint, value.shape)), dtype_of(value.dtype, name), tuple(map(_hint, value.stride())))


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else _EXTENTS[0] if size.node.hint is None else int(size.node.hint)


def _written(program: ir.Program) -> list[str]:
    if write := outside(program).write:
        raise CompileError(
            "torch must know which tensors an operator writes, and this one writes through an address; "
            "call the kernel in a torch.library.custom_op that takes the list of tensors",
            write.loc,
        )
    written = visit.written(program.body)
    return [param.name for param in program.params if param in written]


def _kind(kernel: Kernel, parameter: inspect.Parameter, example: object) -> str:
    """A parameter's type in the schema; "" if it has none there, and so keeps its default."""
    name, annotation, default = parameter.name, parameter.annotation, parameter.default
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise CompileError(f"an operator has a fixed list of parameters, and {kernel.name} has {parameter}")
    if dtype := kernel.scalars.get(name):
        return "float" if dtype.is_float else "SymInt" if dtype.is_integer else "bool"
    if name in kernel.tensors:
        return "Tensor"
    value = default if example is _EMPTY or example is None else example
    if isinstance(value, (DType, torch.dtype)):
        return "ScalarType"
    spelt = str(getattr(annotation, "__name__", annotation)).removesuffix(" | None")
    for kind in (spelt, type(value).__name__):
        if kind in ("int", "float", "bool", "str"):
            return kind
    if isinstance(value, (tuple, list)) and all(type(item) is int for item in value):
        return "int[]"
    if value is _EMPTY or value is None or isinstance(value, torch.Tensor):
        return "Tensor"
    if value is not default:
        raise ArgumentError(f"an operator cannot take a {type(value).__name__}, as `{name}` is; make that its default")
    return ""


def _literal(default: Any) -> str | None:
    """How a schema spells a default. "None" stands for one that it cannot spell."""
    if default is _EMPTY:
        return None
    if type(default) in (int, bool) or (type(default) is float and math.isfinite(default)):
        return repr(default)
    return json.dumps(default) if type(default) is str and default.isidentifier() and default.isascii() else "None"


def _sketch(kernel: Kernel, parameters: list[Parameter]) -> ir.Program:
    first = None
    for arguments, extent in _guesses(kernel, parameters):
        try:
            return kernel.trace(arguments, extent)
        except Exception as error:  # the user's own assertions among them
            first = first or error
    raise CompileError(
        f"{kernel.name} could not be traced without its arguments, so its schema is unknown; "
        "give custom_op the arguments of one call, as in example=(x, y, 128). "
        f"The first attempt gave {type(first).__name__}: {first}"
    ) from first


def _guesses(kernel: Kernel, parameters: list[Parameter]) -> Iterator[tuple[dict[str, Any], int]]:
    """Arguments to try, the likeliest first. Optional tensors are given at first, as they may be written."""
    statics = {
        name: _STAND_INS.get(kind) if default is _EMPTY else default
        for name, kind, default in parameters
        if kind != "Tensor" and name not in kernel.scalars
    }
    tensors = [each.name for each in parameters if each.kind == "Tensor"]
    required = [each.name for each in parameters if each.kind == "Tensor" and each.default is not None]
    choices = [
        [name for name in names if name not in left] for names in (tensors, required) for left in (kernel.typed, ())
    ]
    for names in dict.fromkeys(map(tuple, choices)):
        mixtures = itertools.islice(itertools.product(_RANKS, repeat=len(names)), _MOST_MIXTURES)
        ranks = dict.fromkeys([*((rank,) * len(names) for rank in _RANKS), *mixtures])
        for extent, dtype, chosen in itertools.product(_EXTENTS, _DTYPES, ranks):
            shapes = [(extent,) * rank for rank in chosen]
            specs = {name: TensorSpec(shape, dtype, dense_strides(shape)) for name, shape in zip(names, shapes)}
            yield {**statics, **specs}, extent
