"""TileLang's table of torch's dtypes. Importing this imports torch."""

import torch

from pytile.core import dtypes

_found = {each: dtypes.lookup(each) for each in vars(torch).values() if isinstance(each, torch.dtype)}
_TORCH_DTYPE_TO_STR = {theirs: str(ours) for theirs, ours in _found.items() if ours is not None}
