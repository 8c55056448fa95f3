"""Work on one whole array, by pytile and by torch: what the memory-bound tables are made of."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import pytile
from benchmarks import peers
from benchmarks.measure import check, of_a_copy

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1e-2, torch.float32: 1e-4, torch.float64: 1e-10}
_PIECE = 1 << 26  # elements that are checked at once, since the reference takes many bytes for each
Function = Callable[[torch.Tensor], torch.Tensor]


class Case(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    ours: Function
    reference: Function  # of the input in float64
    in_torch: Function | None = None  # the same work, as a user of torch writes it
    apart: tuple[int, int] | None = (0, 0)  # an axis of the input whose slices are independent, and its axis after

    def input(self) -> torch.Tensor:
        if self.dtype.is_floating_point:
            return torch.randn(self.shape, device="cuda", dtype=self.dtype)
        return torch.randint(-99, 100, self.shape, device="cuda", dtype=self.dtype)

    def verify(self, x: torch.Tensor, result: torch.Tensor) -> None:
        count, axes = (-(-x.numel() // _PIECE), self.apart) if self.apart else (1, (0, 0))
        for piece, got in zip(x.chunk(count, axes[0]), result.chunk(count, axes[1]), strict=True):
            want = self.reference(piece.double())
            if not self.dtype.is_floating_point:
                want = want.long().to(self.dtype).double()  # sums wrap
            check(got, want, TOLERANCES.get(self.dtype, 0))

    def ratio(self, function: Function | None = None, runs: int = 7) -> float:
        """The speed of `ours`, or of another function, as a fraction of a device copy's."""
        x = self.input()
        return of_a_copy(partial(function or self.ours, x), 2 * x.nbytes, partial(self.verify, x), runs)

    def compiled_ratio(self, runs: int = 7) -> float:
        return self.ratio(peers.torch_compiled(self.in_torch), runs)


def _column_sums(x: torch.Tensor) -> torch.Tensor:
    """torch's scan is slow down columns, and along few rows; but quick on a vector."""
    if x.shape[1] <= 32:
        return torch.stack([column.contiguous().cumsum(0) for column in x.T], 1)
    return x.T.contiguous().cumsum(1).T


def _row_sums(x: torch.Tensor) -> torch.Tensor:
    """It is slow along very short rows too."""
    return x.T.contiguous().cumsum(0).T if x.shape[-1] <= 128 else x.cumsum(-1)


def _normalised(x: torch.Tensor) -> torch.Tensor:
    """torch's rms_norm gives a block to each row, however short."""
    return x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt()


def _softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(1)


def _rms_norm(x: torch.Tensor) -> torch.Tensor:
    return torch.rms_norm(x, x.shape[1:], None, 1e-6)


def _narrow_sums(x: torch.Tensor, dim: int, deterministic: bool = False) -> torch.Tensor:
    """In the input's own dtype, so that as many bytes move as in the copy that it is measured against."""
    return pytile.ops.cumsum(x, dim, dtype=x.dtype, deterministic=deterministic)


# The fields of a Case, after its shape and dtype.
ROW_SUMS = partial(_narrow_sums, dim=-1), _row_sums, lambda x: x.cumsum(-1, dtype=x.dtype)
COLUMN_SUMS = partial(_narrow_sums, dim=0), _column_sums, lambda x: x.cumsum(0, dtype=x.dtype), (1, 1)
SOFTMAX = pytile.ops.softmax, _softmax, _softmax
RMS_NORM = pytile.ops.rms_norm, _normalised, _rms_norm
TRANSPOSE = pytile.fuse(lambda x: x.T), lambda x: x.T, lambda x: x.T.contiguous(), (0, 1)
