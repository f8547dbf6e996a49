"""FlashAttention-2's calls, with its signatures and conventions, on Swath's kernels."""

from typing import Any

import torch
from torch import Tensor

from swath import UnsupportedError
from swath._request import Window
from swath.torch import append, attention
from swath.torch._arguments import expect_tensor, forwards_to
from swath.torch._forms import PLAIN, SUMMED_LENGTHS
from swath.torch.modules.rotary import turn

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    window: Window,
    softcap: float,
    with_lse: bool,
    **options: Any,
) -> Any:
    """Translates the conventions: `causal` cuts the window, a cap of 0 is none, and an empty row's lse is +inf."""
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window_size is {window!r}; expected a pair (left, right)")
    if causal:
        window = (window[0], 0)
    result = attention(q, k, v, scale=scale, window=window, softcap=softcap or None, return_lse=with_lse, **options)
    if not with_lse:
        return result
    out, lse = result
    return out, lse.masked_fill(lse.isneginf(), torch.inf)


def _with_probabilities(result: tuple[Tensor, Tensor], dropout_p: float) -> tuple[Tensor, Tensor, Tensor]:
    """Without dropout FlashAttention leaves the probabilities empty too."""
    if dropout_p:
        raise UnsupportedError("return_attn_probs with dropout_p: Swath never stores the probabilities")
    return *result, result[0].new_empty(0)


def _parts(name: str, tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.ndim < 4 or tensor.shape[-3] != len(name):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [..., {len(name)}, head, dim]")
    return tensor.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on [batch, token, head, dim]."""
    result = _attend(
        q, k, v, softmax_scale, causal, window_size, softcap, return_attn_probs,
        dropout_p=dropout_p, alibi_slopes=alibi_slopes, deterministic=deterministic,
    )  # fmt: skip
    return _with_probabilities(result, dropout_p) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on packed [token, head, dim]. With `block_table`, k and v are [page, page size, head, dim]."""
    paged = block_table is not None
    result = _attend(
        q, k, v, softmax_scale, causal, window_size, softcap, return_attn_probs,
        dropout_p=dropout_p, alibi_slopes=alibi_slopes, deterministic=deterministic,
        cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q, max_seqlen_kv=max_seqlen_k, page_table=block_table,
        cu_seqlens_kv=None if paged else cu_seqlens_k,
        seqlens_kv=expect_tensor("cu_seqlens_k", cu_seqlens_k) if paged else None,
        _form=SUMMED_LENGTHS if paged else PLAIN,
    )  # fmt: skip
    return _with_probabilities(result, dropout_p) if return_attn_probs else result


@forwards_to(flash_attn_func, 3)
def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` on [batch, token, 3, head, dim]."""
    q, k, v = _parts("qkv", qkv)
    return flash_attn_func(q, k, v, *args, **kwargs)


@forwards_to(flash_attn_func, 3)
def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` with kv as [batch, token, 2, head, dim]."""
    k, v = _parts("kv", kv)
    return flash_attn_func(q, k, v, *args, **kwargs)


@forwards_to(flash_attn_varlen_func, 7, -1)
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func` on [token, 3, head, dim]."""
    q, k, v = _parts("qkv", qkv)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


@forwards_to(flash_attn_varlen_func, 3, -1)
def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func` with kv as [token, 2, head, dim]."""
    k, v = _parts("kv", kv)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v`, if given, into the caches from `cache_seqlens` on, then attends to the caches.

    There is no gradient. `num_splits` is only a hint.
    """
    _expect_together("k and v", k, v)
    _expect_together("rotary_cos and rotary_sin", rotary_cos, rotary_sin)
    if cache_batch_idx is not None and block_table is not None:
        raise ValueError("cache_batch_idx is given with block_table; expected at most one of them")
    # An entry of a contiguous cache is one long page.
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[-1])
    if cache_seqlens is None and k is not None:
        raise ValueError("cache_seqlens is missing; expected it with k and v, to say where they go")
    if cache_seqlens is None and table is not None:
        cache_seqlens = capacity
    lengths = (
        torch.full(q.shape[:1], cache_seqlens, device=q.device) if isinstance(cache_seqlens, int) else cache_seqlens
    )

    if k is not None and v is not None and lengths is not None:
        if rotary_cos is not None and rotary_sin is not None:
            _expect_rotary_tables(rotary_cos, rotary_sin, capacity, q.shape[-1])
            # Without a band the queries have no order, and all take the first new position.
            steps = q.shape[1] if causal or tuple(window_size) != (-1, -1) else 1
            q = _rotated(q, rotary_cos, rotary_sin, lengths, steps, rotary_interleaved)
            k = _rotated(k, rotary_cos, rotary_sin, lengths, k.shape[1], rotary_interleaved)
        lengths = lengths + k.shape[1]
        append(
            k_cache, v_cache, k, v, torch.arange(len(q), device=q.device)[:, None] if table is None else table, lengths
        )
    elif rotary_cos is not None:
        raise ValueError("rotary_cos is given without k and v; expected new keys to rotate")

    key_range = None
    if cache_leftpad is not None:
        key_range = torch.nn.functional.pad(cache_leftpad[:, None, None], (0, 1), value=capacity)
        key_range = key_range.expand(-1, q.shape[1], -1)
    return _attend(
        q, k_cache, v_cache, softmax_scale, causal, window_size, softcap, return_softmax_lse,
        seqlens_kv=lengths, page_table=table, key_range=key_range, alibi_slopes=alibi_slopes,
    )  # fmt: skip


def _expect_together(names: str, first: Tensor | None, second: Tensor | None) -> None:
    if (first is None) != (second is None):
        raise ValueError(f"only one of {names} is given; expected both or neither")


def _expect_rotary_tables(cos: Tensor, sin: Tensor, capacity: int, dim: int) -> None:
    if cos.shape != sin.shape or cos.ndim != 2 or len(cos) < capacity or 2 * cos.shape[1] > dim:
        raise ValueError(
            f"rotary_cos and rotary_sin have shapes {list(cos.shape)} and {list(sin.shape)}; "
            f"expected both to be [at least {capacity}, at most {dim // 2}]"
        )


def _rotated(tokens: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, steps: int, interleaved: bool) -> Tensor:
    """A position outside the tables is outside the cache too, which the later calls deal with."""
    positions = (starts[:, None] + torch.arange(steps, device=starts.device)).clamp(0, len(cos) - 1)
    rows = torch.stack([cos[positions], sin[positions]]).float()[:, :, :, None]
    cos, sin = rows.repeat_interleave(2, -1) if interleaved else rows.tile(2)
    return turn(tokens, cos, sin, interleaved)
