"""Lengths from a padding mask.

The library does it in one launch. PyTorch's six operations serve whatever has to see operators.
"""

from typing import Any

import torch
from torch import Tensor

from swath._native import torch_read_padding
from swath.torch._eager import watched

_ALL_KEYS = 2**29  # the most rows that a tensor may have


def read_mask(hidden: Tensor, of_keys: bool, of_queries: bool) -> Any:
    """From bool [batch, 1, 1, row]: where the last token ends, a `mask` of keys and a `key_range` of queries."""
    found = None if watched() else torch_read_padding(hidden, of_keys, of_queries)
    if found is not None:
        return found
    visible, (batch, _, _, rows) = ~hidden, hidden.shape
    ends = visible * torch.arange(1, rows + 1, dtype=torch.int32, device=hidden.device)
    all_keys = torch.arange(0, 2 * _ALL_KEYS, _ALL_KEYS, dtype=torch.int32, device=hidden.device)  # without a copy
    key_range = visible.view(batch, rows, 1) * all_keys if of_queries else None
    return (ends.amax if rows else ends.sum)((1, 2, 3)), visible, key_range
