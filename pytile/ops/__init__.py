"""Ready-made kernels over whole arrays, written in the language.

They take any library's arrays, and return new arrays of the same library and device.
An input that is not contiguous is copied first.
"""

from pytile.ops._dispatch import (
    associative_scan,
    attention,
    compress_sparse,
    cross_entropy,
    cummax,
    cumprod,
    cumsum,
    grouped_matmul,
    layer_norm,
    linear_recurrence,
    logcumsumexp,
    matmul,
    paged_attention,
    rms_norm,
    softmax,
    topk,
)

__all__ = [
    "associative_scan",
    "attention",
    "compress_sparse",
    "cross_entropy",
    "cummax",
    "cumprod",
    "cumsum",
    "grouped_matmul",
    "layer_norm",
    "linear_recurrence",
    "logcumsumexp",
    "matmul",
    "paged_attention",
    "rms_norm",
    "softmax",
    "topk",
]
