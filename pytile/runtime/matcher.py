"""Recognise several torch tensors in one C call, which takes a quarter of the time of asking each for its type."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pytile.runtime.pysource import PySource

_PATIENCE = 64  # calls that it missed, after which it takes the latest as its example


class Matcher:
    """`matches` is true only of tensors with the kinds, devices, shapes and strides of accepted ones. It keeps none.

    It is torch.compile's own guard, which also tells apart what kernels do not: inference mode,
    `requires_grad`, and which arguments are one object. So a miss proves nothing, and a match proves that
    no tensor requires grad, unless it `has_met_gradients`.
    """

    def __init__(self, examples: Sequence[Any]) -> None:
        self.has_met_gradients, self._misses = False, 0
        self._follow(examples)

    def learn(self, *tensors: Any) -> None:
        """These were missed, and then accepted."""
        self._misses += 1
        if self._misses % _PATIENCE == 0:
            self._follow(tensors)

    def _follow(self, examples: Sequence[Any]) -> None:
        if any(each.requires_grad for each in examples):  # first, and for good: other threads may be matching
            self.has_met_gradients = True
        self.matches = _guard(examples)


def _guard(examples: Sequence[Any]) -> Callable[..., bool]:
    torch, identities = sys.modules["torch"], [id(each) for each in examples]
    firsts = [identities.index(identity) for identity in identities]
    distinct = [examples[at] for at in dict.fromkeys(firsts)]
    if all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in distinct) and _guards_are_strict():
        if (check := _tensor_guards(*distinct))(*distinct) is True:
            return check if len(distinct) == len(examples) else _with_repeats(tuple(firsts))(check)
    return lambda *tensors: False


def _tensor_guards(*examples: Any) -> Callable[..., bool]:
    make = sys.modules["torch"]._C._dynamo.guards.TensorGuards
    return make(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.cache
def _guards_are_strict() -> bool:
    """Whether this torch has the guards, which are private, and they see each difference that an entry relies on."""
    torch = sys.modules["torch"]
    with suppress(AttributeError, TypeError, RuntimeError):
        make = functools.partial(torch.empty, (2, 2), dtype=torch.float32, device="cpu")
        x = make()
        others = [x[:1], x[..., None], x.t(), make(dtype=torch.int32), make(device="meta"), make(requires_grad=True)]
        others += [torch._neg_view(x), x.as_subclass(type("Subclass", (torch.Tensor,), {})), None]
        # A tensor with no memory can claim any device number, so no GPU is touched.
        shell = type("Shell", (torch.Tensor,), {"__torch_dispatch__": classmethod(lambda *_, **__: NotImplemented)})
        here, there = (torch.Tensor._make_wrapper_subclass(shell, (2,), device=f"cpu:{index}") for index in (0, 1))
        check = _tensor_guards(x)
        return check(make()) is True and not any(map(check, others)) and not _tensor_guards(here)(there)
    return False


@functools.cache
def _with_repeats(firsts: tuple[int, ...]) -> Callable[..., Any]:
    """A wrapper for a check of distinct tensors. Each argument must be the object at its position in `firsts`."""
    source = PySource()
    names = [source.fresh("a") for _ in firsts]
    tests = [f"{name} is {names[first]}" for name, first in zip(names, firsts) if name != names[first]]
    tests.append(f"check({', '.join(names[at] for at in dict.fromkeys(firsts))})")
    source.line(f"return lambda {', '.join(names)}: {' and '.join(tests)}")
    return source.define("repeats", "check")
