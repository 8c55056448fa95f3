"""Ready-made kernels over whole arrays, written in the language.

They take NumPy arrays and torch tensors, and return new arrays of the same library and device.
An input that is not contiguous is copied first.
"""

from pytile.ops._attention import attention
from pytile.ops._matmul import matmul
from pytile.ops._rows import rms_norm, softmax
from pytile.ops._scan import cummax, cumsum

__all__ = ["attention", "cummax", "cumsum", "matmul", "rms_norm", "softmax"]
