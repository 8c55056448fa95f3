"""TileLang's GEMMs, whose float32 operands go to the tensor cores as tfloat32, and its groups of wgmmas."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pytile.language as T
from pytile import ir
from pytile.frontend.builder import current
from pytile.frontend.launches import Launch
from pytile.frontend.values import static_int
from pytile.irtools import visit
from pytile.language._arguments import Annotations, hints
from pytile.language._tiles import emit_gemm


def _with_full_waits(launch: Launch, body: ir.Body) -> ir.Body:
    return visit.rewrite(body, lambda stmt: (replace(stmt, pending=0),) if isinstance(stmt, ir.WgmmaWait) else None)


def warpgroup_commit_batch() -> None:
    """A wait counts calls of `T.wgmma_gemm`. In a kernel that makes other groups too, each waits for them all."""
    rewrites = current("T.warpgroup_commit_batch").on_device("a group of wgmmas").rewrites
    if _with_full_waits not in rewrites:
        rewrites.append(_with_full_waits)


def _check_hints(asynchronous: bool, wg_wait: object, annotations: Annotations) -> None:
    """`T.gemm` is complete when it returns. With a `wg_wait`, TileLang's leaves a group for later waits to count."""
    hints(annotations)
    if static_int((annotations or {}).get("wg_wait", wg_wait), "wg_wait", least=-1) != 0 and not asynchronous:
        warpgroup_commit_batch()


def _dense(asynchronous: bool) -> Callable[..., None]:
    def gemm(
        A: object,
        B: object,
        C: object,
        transpose_A: bool = False,
        transpose_B: bool = False,
        policy: T.GemmWarpPolicy = T.GemmWarpPolicy.Square,
        clear_accum: object = False,
        k_pack: Any = 1,
        wg_wait: Any = 0,
        mbar: object = None,
        *,
        annotations: Annotations = None,
    ) -> None:
        """As pytile's own. Before sm_100 nothing arrives on `mbar`, which later releases take in `k_pack`'s place."""
        for given in (k_pack, wg_wait):
            annotations = given if isinstance(given, Mapping) else annotations
        _check_hints(asynchronous, 0 if wg_wait is None or wg_wait is annotations else wg_wait, annotations)
        emit_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum, asynchronous, exact=False)

    gemm.__name__ = "wgmma_gemm" if asynchronous else "gemm"  # which stored tuning keys hold
    return gemm


def _sparse(asynchronous: bool) -> Callable[..., None]:
    def gemm_sp(
        A_sparse: object,
        E: object,
        B: object,
        C: object,
        transpose_A: bool = False,
        transpose_E: bool = False,
        transpose_B: bool = False,
        policy: T.GemmWarpPolicy = T.GemmWarpPolicy.Square,
        clear_accum: object = False,
        wg_wait: Any = 0,
        annotations: Annotations = None,
    ) -> None:
        if asynchronous and not isinstance(wg_wait, int):
            wg_wait, annotations = 0, wg_wait
        _check_hints(asynchronous, wg_wait, annotations)
        emit_gemm(A_sparse, B, C, transpose_A, transpose_B, policy, clear_accum, asynchronous, False, (E, transpose_E))

    return gemm_sp


gemm, wgmma_gemm, gemm_sp, wgmma_gemm_sp = _dense(False), _dense(True), _sparse(False), _sparse(True)

NAMES: dict[str, Any] = {
    **dict.fromkeys(("gemm", "gemm_v1", "gemm_v2"), gemm),
    **dict.fromkeys(("wgmma_gemm", "wgmma_mma"), wgmma_gemm),
    **dict.fromkeys(("gemm_sp", "gemm_sp_v2"), gemm_sp),
    "wgmma_gemm_sp": wgmma_gemm_sp,
    "warpgroup_commit_batch": warpgroup_commit_batch,
    "warpgroup_wait": lambda num_mma: T.wait_wgmma(num_mma),
    "warpgroup_arrive": lambda: None,  # each GEMM begins with that fence
    "warpgroup_fence_operand": lambda buffer_or_ptr, offset=0, num_regs=None, dtype=None: None,  # as each wait does
}
