"""The front end: a Python function becomes tile IR.

`source` captures the function, `rewrite` turns its control flow into calls of `hooks`, and `trace`
runs it on symbolic `values` and `buffers`, whose operations add statements to the `builder`.
"""

from pytile.frontend.parameters import TensorSpec
from pytile.frontend.trace import KernelFunction, PrimFunc, Traced

__all__ = ["KernelFunction", "PrimFunc", "TensorSpec", "Traced"]
