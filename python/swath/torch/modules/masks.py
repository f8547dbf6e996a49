"""Spells Transformer Engine's mask types, masks and lengths as arguments of `swath.torch.attention`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from swath._request import Diagonal
from swath.torch._arguments import expect_choice
from swath.torch._forms import FLAT_HEADS, SUMMED_LENGTHS
from swath.torch._padding import read_mask
from swath.torch.modules.base import AttentionMask, CallOptions

# These arguments of `attention`: mask, key_range, cu_seqlens_q, cu_seqlens_kv, seqlens_q, seqlens_kv, max_seqlen_q,
# max_seqlen_kv and _form. A plain tuple, for the host time.
Visibility = tuple[Any, ...]


class MaskType(NamedTuple):
    name: str
    padding: bool = False
    causal: bool = False
    bottom_right: bool = True  # for a type that is not causal, only the default


MASK_TYPES = {
    kind.name: kind
    for kind in (
        MaskType("no_mask"),
        MaskType("padding", padding=True),
        MaskType("causal", causal=True, bottom_right=False),
        MaskType("padding_causal", padding=True, causal=True, bottom_right=False),
        MaskType("causal_bottom_right", causal=True),
        MaskType("padding_causal_bottom_right", padding=True, causal=True),
        MaskType("arbitrary"),
    )
}


def mask_type(name: str) -> MaskType:
    if name not in MASK_TYPES:
        name = "padding_causal" if name in ("padding,causal", "causal,padding") else name
        expect_choice("attn_mask_type", name, MASK_TYPES)
    return MASK_TYPES[name]


def diagonal(kind: MaskType, flag: bool | None, equal_lengths: bool, cached: bool) -> Diagonal:
    """New tokens follow the cached ones, so with a cache every causal type is bottom-right."""
    bottom_right = kind.bottom_right or cached
    if flag is not None and flag != bottom_right:
        expect_choice("bottom_right_diagonal", flag, (True, False, None))
        if kind.causal and not equal_lengths:
            raise ValueError(
                f"bottom_right_diagonal is {flag} and attn_mask_type is {kind.name!r}{' with a cache' * cached}, "
                f"and queries and keys may differ in length; expected {bottom_right} or None"
            )
        bottom_right = flag
    return "bottom_right" if bottom_right else "top_left"


def _expect_bool(mask: object) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype is not torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"attention_mask is {found}; expected a bool tensor that is True where a position is hidden")
    return mask


def _expect_padding(mask: object, batch: int, rows: int) -> Tensor:
    if isinstance(mask, Tensor) and mask.dtype is torch.bool and mask.shape == (batch, 1, 1, rows):
        return mask
    shape = list(_expect_bool(mask).shape)
    raise ValueError(f"attention_mask has shape {shape}; expected [{batch}, 1, 1, {rows}] for padding")


def _padding_mask(mask: AttentionMask, batch: int, queries: int, keys: int) -> Visibility:
    """The padding may be on either side, or in holes: nothing on the host can tell without a wait."""
    query_mask, key_mask = mask if isinstance(mask, (tuple, list)) else (mask, mask)
    same = key_mask is query_mask and keys == queries
    seqlens_q, is_key, key_range = read_mask(_expect_padding(query_mask, batch, queries), same, True)
    seqlens_kv = seqlens_q
    if not same:
        seqlens_kv, is_key, _ = read_mask(_expect_padding(key_mask, batch, keys), True, False)
    return is_key, key_range, None, None, seqlens_q, seqlens_kv, None, None, FLAT_HEADS


def _lengths(options: CallOptions, packed: bool, is_self: bool, mask: Tensor | None) -> Visibility:
    """Packed sequences start at the padded sums. Other sums give true lengths."""
    sums_q, starts_q = options.cu_seqlens_q, options.cu_seqlens_q_padded
    sums_kv, starts_kv = options.cu_seqlens_kv, options.cu_seqlens_kv_padded
    if is_self and sums_kv is None:
        sums_kv, starts_kv = sums_q, starts_q
    if not packed:
        if starts_q is not None or starts_kv is not None:
            raise ValueError("cu_seqlens_q_padded or cu_seqlens_kv_padded is given; expected them only with 'thd'")
        return mask, None, None, None, sums_q, sums_kv, None, None, FLAT_HEADS | SUMMED_LENGTHS
    if starts_q is None or starts_q is sums_q or sums_q is None:
        starts_q, sums_q = sums_q, None
    if starts_kv is None or starts_kv is sums_kv or sums_kv is None:
        starts_kv, sums_kv = sums_kv, None
    form = FLAT_HEADS if sums_q is None and sums_kv is None else FLAT_HEADS | SUMMED_LENGTHS
    return mask, None, starts_q, starts_kv, sums_q, sums_kv, options.max_seqlen_q, options.max_seqlen_kv, form


def visibility(
    kind: MaskType, options: CallOptions, qkv_format: str, q: Tensor, k: Tensor, is_self: bool
) -> Visibility:
    """Where sequences lie and what the mask hides. A cache brings its own lengths."""
    mask, packed, cached = options.attention_mask, qkv_format == "thd", options.inference_params is not None
    has_lengths = options.cu_seqlens_q is not None or options.cu_seqlens_kv is not None
    visible = None
    if mask is None:
        if kind.name == "arbitrary" or (not has_lengths and kind.padding and not cached):
            wanted = "attention_mask or cu_seqlens_q" if kind.padding else "attention_mask"
            raise ValueError(f"attn_mask_type is {kind.name!r}; expected {wanted} with it")
    elif kind.name == "no_mask":
        raise ValueError("attention_mask is given and attn_mask_type is 'no_mask'; expected 'padding' or 'arbitrary'")
    elif not kind.padding:
        visible = ~_expect_bool(mask)
    elif not (has_lengths or packed or cached):
        axis, shape = 1 if qkv_format == "bshd" else 0, q.shape
        return _padding_mask(mask, shape[1 - axis], shape[axis], k.shape[axis])
    if (has_lengths or packed) and not cached:
        return _lengths(options, packed, is_self, visible)
    return visible, None, None, None, None, None, None, None, FLAT_HEADS
