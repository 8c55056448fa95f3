"""The front end: a Python function becomes tile IR.

`source` captures the function, `rewrite` turns its control flow into calls of `hooks`, and `trace`
runs it on symbolic `values` and `buffers`, whose operations add statements to the `builder`.
When the trace has ended, `launches` lists the steps that finish each kernel.
"""

from pytile.frontend.parameters import TensorSpec
from pytile.frontend.trace import KernelFunction, PrimFunc, Traced

__all__ = ["KernelFunction", "PrimFunc", "TensorSpec", "Traced"]
