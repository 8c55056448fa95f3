"""`pytile.fuse`: pointwise operations and permutations of whole arrays, as one kernel.

`graph` traces the function, with the dtypes of `promotion`. `executable` compiles a graph: `domain` lays its tensors
over one iteration space, `planning` chooses the `TransposeParams` of `params`, and `schedules` writes the kernel in
the language itself. `derivatives` makes new graphs of a graph, and `gradients` offers them to torch.
"""

from pytile.fusion.fused import fuse
from pytile.fusion.params import TransposeParams

__all__ = ["TransposeParams", "fuse"]
