"""Keep torch's autograd from being silently wrong about a kernel, whose derivative it does not know."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pytile.errors import ArgumentError
from pytile.runtime import dynamo

_CURE = (
    "Register it with pytile.torch.custom_op and a `backward`; or, if no gradient is meant to pass, "
    "detach() its arguments or call it under torch.no_grad()"
)


@functools.cache
def version_counter() -> Callable[[Iterable[Any]], object]:
    """A function that counts a write to each of some tensors, so that a backward pass that saved one refuses to run."""
    torch = sys.modules["torch"]
    try:
        torch._C._increment_version(())
    except (AttributeError, TypeError, RuntimeError):  # torch 2.4's takes one tensor
        return lambda tensors: [torch.autograd.graph.increment_version(t) for t in tensors if not t.is_inference()]
    return torch._C._increment_version


def is_recording(values: Iterable[Any]) -> bool:
    """Whether a backward pass could go through what is computed from these. They need not be tensors."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return False
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def may_differentiate(values: Sequence[Any]) -> bool:
    """Whether autograd, in either mode, or torch.func may be following these."""
    torch = sys.modules.get("torch")
    if torch is not None and (in_forward_mode() or torch._C._are_functorch_transforms_active()):
        return any(isinstance(value, torch.Tensor) for value in values)
    return is_recording(values)


def is_transformed(value: object) -> bool:
    """Whether this is one of the wrappers that torch.func puts around tensors."""
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(value))


def suspended() -> AbstractContextManager[object]:
    """`torch.no_grad()`, without an import of torch."""
    return torch.no_grad() if (torch := sys.modules.get("torch")) else nullcontext()


# ---------------------------------------------------------------------------------- forward mode


def in_forward_mode() -> bool:
    """Whether any tensor could have a tangent."""
    return (torch := sys.modules.get("torch")) is not None and torch.autograd.forward_ad._current_level >= 0


def refuse_tangents(what: str, arguments: Mapping[str, Any]) -> None:
    """Raise if `what`, which has no forward-mode derivative, would drop an argument's tangent."""
    if in_forward_mode():
        torch = sys.modules["torch"]
        for name, value in arguments.items():
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, torch.Tensor) and torch.autograd.forward_ad.unpack_dual(each).tangent is not None:
                    raise ArgumentError(
                        f"`{name}` has a tangent, and {what} has no forward-mode derivative; detach() it, use reverse "
                        "mode, or make the call inside a torch.autograd.Function that has a `jvp`"
                    )


def guard_operator(operator: Any, body: Callable[..., Any] | None = None) -> None:
    """Make a `torch.library.custom_op` refuse where torch would take its derivative to be 0, or keep an old one.

    That is in forward mode; and, if it writes to its arguments, wherever one requires grad, as with `out=`.
    Given the operator's `body`, a call that nothing records or transforms goes straight there.
    """
    torch, overload = sys.modules["torch"], operator._opoverload
    name, names = overload._schema.name, [argument.name for argument in overload._schema.arguments]
    usual, is_mutable = torch._library.autograd.make_autograd_impl(overload, operator), overload._schema.is_mutable
    body = body if hasattr(torch._C.DispatchKeySet, "from_raw_repr") else None  # which older versions lack

    def guard(keyset: Any, *args: Any) -> Any:
        if in_forward_mode():
            refuse_tangents(name, dict(zip(names, args)))
        if is_mutable and is_recording(args):
            first = next(each for each, value in zip(names, args) if is_recording([value]))
            raise ArgumentError(
                f"`{first}` requires grad, but {name} writes to its arguments and so has no gradient; "
                "detach it, or call the operator under torch.no_grad()"
            )
        if (
            body
            and _only_runs(keyset.raw_repr())
            and not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args))
        ):
            return body(*args)
        return usual(keyset, *args)

    dynamo.opaque(guard)
    for key in ("AutogradCPU", "AutogradCUDA"):  # the operator's own library ends when its name is registered again
        operator._lib.impl(overload, guard, key, with_keyset=True)


@functools.cache
def _only_runs(bits: int) -> bool:
    """Whether a set of dispatch keys has nothing between autograd and the device's own kernel."""
    core = sys.modules["torch"]._C
    keys = core.DispatchKeySet.from_raw_repr(bits) & core._after_autograd_keyset
    keys = keys.remove(core.DispatchKey.ADInplaceOrView).remove(core.DispatchKey.BackendSelect)
    return keys.highestPriorityTypeId() in (core.DispatchKey.CPU, core.DispatchKey.CUDA)


# ---------------------------------------------------------------------------------- reverse mode


def record_call(name: str, used: Iterable[Any], written: Iterable[Any], made: Iterable[Any]) -> None:
    """The kernel `name` has run on the arrays `used`, of which some are `written`, and has returned those `made`.

    A backward pass through any of its results is now an error. The exception is an optimiser's step that lacks
    `torch.no_grad()`: parameters that are computed only from themselves and from that step's state stay parameters.
    """
    sources = [tensor for tensor in _differentiable(used) if tensor.requires_grad]
    if not sources:
        return
    changed = _differentiable(written)
    leaves = {id(_whole(tensor)) for tensor in changed if tensor.requires_grad and _whole(tensor).is_leaf}
    is_step = bool(leaves) and all(
        id(whole) in leaves or getattr(whole.grad_fn, "is_step", False) for whole in map(_whole, sources)
    )
    results = [tensor for tensor in changed if not (is_step and id(_whole(tensor)) in leaves)]
    what = "has written in place to" if results else "has computed"
    message = (
        f"a pytile kernel {what} a tensor that this backward pass goes through: "
        f"{name} was called directly, so its gradient is unknown. {_CURE}"
    )
    if node := _poison([*results, *made], sources, message):
        node.is_step = is_step


def refuse_other_library(what: str, arguments: Mapping[str, Any]) -> None:
    """`what` gives floats in arrays that are not torch's. Raise if that would cut an argument's graph, or tangent."""
    refuse_tangents(what, arguments)
    for name, value in arguments.items():
        if is_recording([value]):
            raise ArgumentError(
                f"`{name}` requires grad, but {what} would put its results in another library's arrays, where no "
                f"gradient can pass; make the other arrays torch tensors, or pass {name}.detach()"
            )


def _poison(results: Iterable[Any], sources: Sequence[Any], message: str) -> Any:
    """Make a backward pass that reaches any of `results` raise a RuntimeError, and give the node that does.

    The tensors are changed in place. They then depend on `sources`, so `torch.autograd.grad` cannot skip the node.
    """
    torch, wholes = sys.modules["torch"], {}
    for tensor in _differentiable(results):
        whole = wholes[id(_whole(tensor))] = _whole(tensor)
        if tensor is not whole:  # one from `chunk` or `unbind` would otherwise refuse to follow its base's history
            torch._C._autograd._set_creation_meta(tensor, torch._C._autograd.CreationMeta.DEFAULT)
        if whole.is_leaf and whole.requires_grad:  # torch gives no history to a leaf that requires grad
            whole.requires_grad_(False)
    if not wholes:
        return None
    return _without_gradient().apply(message, len(wholes), *wholes.values(), *map(_with_history, sources))[0].grad_fn


def _differentiable(values: Iterable[Any]) -> list[Any]:
    kind = sys.modules["torch"].Tensor
    return [value for value in values if isinstance(value, kind) and value.is_floating_point()]


def _with_history(tensor: Any) -> Any:
    """The tensor; or its base, if it is a view, such as `chunk` makes, that a write has left with no history."""
    try:
        tensor.grad_fn  # noqa: B018
    except RuntimeError:
        return tensor._base
    return tensor


def _whole(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


@functools.cache
def _without_gradient() -> Any:
    def forward(context: Any, message: str, count: int, *tensors: Any) -> tuple[Any, ...]:
        context.message = message
        context.set_materialize_grads(False)
        context.mark_dirty(*tensors[:count])
        return tensors[:count]

    def backward(context: Any, *gradients: Any) -> tuple[None, ...]:
        if any(gradient is not None for gradient in gradients):
            raise RuntimeError(context.message)
        return (None,) * len(context.needs_input_grad)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("PytileKernel", (sys.modules["torch"].autograd.Function,), methods)
