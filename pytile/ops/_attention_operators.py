"""`attention` as an operator, and its backward pass as another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pytile.ops import _attention, _mods
from pytile.ops._attention import Options
from pytile.ops._registration import Batching, Framework, Gradient, define, like_first, optional, wide

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? offsets, Tensor? key_offsets, Tensor[] captured"
_OPTIONS = (
    "float? scale, SymInt? back, SymInt? ahead, bool aligns_ends, bool tokens_first, bool deterministic, "
    "str score_mod, str mask_mod"
)


def attention(
    F: Framework, q: Any, k: Any, v: Any, offsets: Any, key_offsets: Any, captured: Sequence[Any], options: Options
) -> tuple[Any, Any, Any]:
    return F.apply(
        "attention",
        F.as_array(q, "q"),
        F.as_array(k, "k"),
        F.as_array(v, "v"),
        optional(F, offsets, "offsets"),
        optional(F, key_offsets, "key_offsets"),
        [F.as_array(each, "an array that a function reads") for each in captured],
        *options,
    )


def _forward(q: Any, k: Any, v: Any, offsets: Any, key_offsets: Any, captured: Any, *options: Any) -> Any:
    return _attention.run_attention(q, k, v, offsets, key_offsets, captured, Options(*options), True)


def _results_like(F: Framework, q: Any, k: Any, v: Any, *rest: Any) -> Any:
    options = Options(*rest[3:])
    lse = q.new_empty((q.transpose(1, 2) if options.tokens_first else q).shape[:-1], dtype=wide(F, q))
    return q.new_empty((*q.shape[:-1], v.shape[-1])), lse, like_first(F, lse) if options.score_mod else q.new_empty(0)


def _backward(dout: Any, dlse: Any, out: Any, lse: Any, lse_rest: Any, learned: list[int], *rest: Any) -> list[Any]:
    return _attention.run_attention_backward(rest[:6], Options(*rest[6:]), (out, lse, lse_rest), (dout, dlse), learned)


def _gradients_like(F: Framework, dout: Any, dlse: Any, out: Any, lse: Any, _: Any, learned: Any, *rest: Any) -> Any:
    return [*(like_first(F, each) for each in rest[:3]), *(lse.new_empty(rest[5][at].shape) for at in learned)]


def _save(F: Framework, results: Sequence[Any], *tensors: Any) -> tuple[Any, ...]:
    return *results, *tensors[:5], *tensors[5]


def _differentiate(F: Framework, needed: Sequence[Any], dout: Any, dlse: Any, _: None, *rest: Any) -> tuple[Any, ...]:
    count = len(Options._fields)
    (out, lse, lse_rest, q, k, v, offsets, key_offsets, *captured), options = rest[:-count], Options(*rest[-count:])
    learned = [at for at, is_needed in enumerate(needed[5]) if is_needed and _mods.loads(options.score_mod, at)]
    inputs = q, k, v, offsets, key_offsets, captured
    dq, dk, dv, *sums = F.apply("attention_backward", dout, dlse, out, lse, lse_rest, learned, *inputs, *options)
    found = {at: F.cast(each, captured[at].dtype) for at, each in zip(learned, sums)}
    return dq, dk, dv, None, None, [found.get(at) for at in range(len(captured))]


def _treats_rows_alike(score_mod: str, mask_mod: str, learned: Sequence[int] = (), **_: object) -> bool:
    """Whether no function reads `b`, and no gradient is summed over the batch."""
    return not (_mods.reads(score_mod, 1) or _mods.reads(mask_mod, 0) or learned)


define(
    f"attention({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _forward,
    _results_like,
    Gradient(_differentiate, _save, results=lambda *tensors: 2),
    [Batching(merged=("q", "k", "v"), applies=_treats_rows_alike)],
)
define(
    f"attention_backward(Tensor dout, Tensor dlse, Tensor out, Tensor lse, Tensor lse_rest, int[] learned, "
    f"{_INPUTS}, {_OPTIONS}) -> Tensor[]",
    _backward,
    _gradients_like,
    batching=[Batching(merged=("dout", "dlse", "out", "lse", "lse_rest", "q", "k", "v"), applies=_treats_rows_alike)],
)
