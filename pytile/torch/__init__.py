"""Kernels as PyTorch operators. Importing this imports torch."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pytile import ir
from pytile.errors import CompileError
from pytile.runtime import autograd, binding
from pytile.support.tracebacks import entry_point
from pytile.torch import _backward, _derived, _fake, _kernels, _schema, _symbolic

__all__ = ["custom_op"]


@entry_point
def custom_op(name: str, kernel: Any, backward: Any = None, *, example: Sequence[object] | None = None) -> Any:
    """Register a kernel as the operator `name`, such as "mylib::scale", and return the operator.

    `kernel` is a decorated function, a compiled kernel, a `@T.prim_func`, a fusion or an autotuned
    function. Its program gives the schema, the mutated arguments and the shapes of the results.
    `example`, the arguments of one call, is needed only if the function cannot be traced without them.

    `backward` is a kernel or a function. It takes the gradient of each result and then, by name,
    any of the kernel's arguments and `output`. It returns the gradients of the tensor arguments.
    A fusion needs none.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise CompileError(f'an operator has a name like "namespace::name", not {name!r}')
    subject = _kernels.adapt(kernel, example)
    if subject is None:
        raise CompileError(f"custom_op takes a pytile kernel or fusion, not {kernel!r}")
    schema = _schema.derive(subject, example)
    rule = None
    if backward is not None:
        if schema.written or not schema.results:
            raise CompileError(
                f"{subject.name} {'writes to its arguments' if schema.written else 'has no results'}, and torch "
                "differentiates only operators that return new tensors; make its outputs with T.empty or out_idx"
            )
        as_kernel = _kernels.adapt(backward)
        rule = _backward.Rule(schema, as_kernel or backward)
        backward = custom_op(f"{name}_backward", backward) if as_kernel else backward
    shapes = _symbolic.Shapes(subject)
    run = _runner(subject, schema, shapes)
    operator = torch.library.custom_op(name, run, mutates_args=schema.written, schema=str(schema))
    operator.register_fake(lambda *args: _fake.results(subject, schema, shapes, schema.bind(args)))
    if rule:
        rule.register(operator, backward)
    elif isinstance(subject, _kernels.Fused):
        _derived.register(name, operator, subject, schema)
    autograd.guard_operator(operator)
    return operator


def _runner(subject: _kernels.Kernel, schema: _schema.Schema, shapes: _symbolic.Shapes) -> Callable[..., Any]:
    checked: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()

    def run(*args: Any) -> Any:
        arguments = schema.bind(args)
        for name in schema.dense:  # torch's operators take any strides, and gradients often are broadcast
            if arguments[name] is not None:
                arguments[name] = arguments[name].contiguous()
        kernel, call = subject.prepare(arguments)
        if kernel not in checked:
            schema.check(kernel._program)
            shapes.check(arguments, kernel._program)
            checked[kernel] = _aliases(kernel._program)
        results = binding.listed(call())
        for at in checked[kernel]:
            results[at] = results[at].clone(memory_format=torch.contiguous_format)
        return schema.pack(results)

    return run


def _aliases(program: ir.Program) -> list[int]:
    """The positions of the results that are an argument or an earlier result, as an operator's may not be."""
    return [at for at, result in enumerate(program.results) if result in program.params + program.results[:at]]


def __dir__() -> list[str]:
    return __all__
