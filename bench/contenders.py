"""Each contender turns a workload into a forward step and a maker of backward steps.

A step returns (out,) or (dQ, dK, dV). A contender raises where it cannot run the workload. A peer
that lacks sinks or the max-logit output is timed without them, which is in its favour.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from inputs import AXES, Inputs
from torch import Tensor
from workloads import Workload

import swath.torch

Step = Callable[[], tuple[Tensor, ...]]
Prepared = tuple[Step, Callable[[bool], Step]]


def refuse(w: Workload, *features: str) -> None:
    for feature in features:
        if w.dtype == feature or getattr(w, feature, False):
            raise NotImplementedError(feature)


def through_autograd(w: Workload, x: Inputs, attend: Callable[..., Tensor]) -> Prepared:
    """`attend(q, k, v, bias, sinks, deterministic)` is differentiated by PyTorch."""
    leaves = [t.detach().requires_grad_(w.train) if t is not None else None for t in (x.q, x.k, x.v, x.bias, x.sinks)]

    def backward(deterministic: bool) -> Step:
        out = attend(*leaves, deterministic)
        wanted = [t for t in leaves if t is not None]
        return lambda: torch.autograd.grad(out, wanted, x.d_out, retain_graph=True)[:3]

    return lambda: (attend(*leaves, True),), backward


def longest(w: Workload) -> dict[str, int]:
    """What every peer is told too."""
    return dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), max(w.lengths)) if w.packed else {}


def key_range(w: Workload) -> Tensor:
    """The workload's band and documents as one range of keys for each query, [1, query, 2]."""
    ranges = [np.stack(pair, -1) for pair in w.key_ranges()]
    shifted = [r + start for r, start in zip(ranges, accumulate(w.lengths, initial=0), strict=False)]
    return torch.tensor(np.concatenate(shifted) if w.packed else ranges[0], dtype=torch.int32)[None]


def in_pages(w: Workload, x: Inputs) -> tuple[Inputs, dict[str, Tensor]]:
    """K and V cut into shuffled pages, and the options that find them."""
    table = torch.randperm(sum(w.lengths) // w.page_size, device=x.k.device)
    k, v = (t.view(-1, w.page_size, *t.shape[2:])[table.argsort()] for t in (x.k, x.v))
    options = {"page_table": table.view(len(w.lengths), -1).int(), "seqlens_kv": table.new_tensor(w.lengths).int()}
    return replace(x, k=k, v=v), options


def ours_in_fp8(w: Workload, x: Inputs) -> Prepared:
    """The entry for tensors that are quantised already. Their scales are 1, as the peers' are."""
    refuse(w, "packed", "bias", "alibi", "dropout", "sinks", "max_logit", "page_size")
    one = torch.ones((), device=x.q.device)
    options = {"window": w.window, "q_scale": one, "k_scale": one, "v_scale": one}

    def backward(deterministic: bool) -> Step:
        call = swath.torch.fp8.forward(x.q, x.k, x.v, deterministic=deterministic, **options)
        return lambda: swath.torch.fp8.backward(call, x.d_out, one)[:3]

    return lambda: (swath.torch.fp8.forward(x.q, x.k, x.v, **options).out,), backward


def ours(w: Workload, x: Inputs) -> Prepared:
    if w.dtype == "fp8":
        return ours_in_fp8(w, x)
    options = {"layout": w.layout, "alibi_slopes": x.slopes, "dropout_p": w.dropout, "return_max_logit": w.max_logit}
    if w.as_key_range:
        options["key_range"] = key_range(w).to(x.q.device)
    elif w.as_mask:
        keys, ranges = torch.arange(w.lengths[0], device=x.q.device), key_range(w).to(x.q.device)[0]
        options["mask"] = (ranges[:, :1] <= keys) & (keys < ranges[:, 1:])
    else:
        options |= {"window": w.window, "cu_seqlens_q": x.cu_seqlens, "cu_seqlens_kv": x.cu_seqlens} | longest(w)
    if w.page_size:
        x, pages = in_pages(w, x)
        options |= pages

    def attend(
        q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None, deterministic: bool
    ) -> Tensor:
        if w.packed and w.as_key_range:
            q, k, v = q[None], k[None], v[None]
        elif w.layout != "bshd":
            q, k, v = (t.permute(AXES[w.layout]) for t in (q, k, v))
        result = swath.torch.attention(q, k, v, bias=bias, sinks=sinks, deterministic=deterministic, **options)
        out = result[0] if w.max_logit else result
        return (out if w.layout == "bshd" else out.permute(AXES[w.layout])).view_as(x.d_out)

    return through_autograd(w, x, attend)


def cudnn(w: Workload, x: Inputs) -> Prepared:
    import cudnn_peer

    return cudnn_peer.prepare(w, x)


def fa2(w: Workload, x: Inputs) -> Prepared:
    """The FlashAttention-2 that ships inside PyTorch."""
    refuse(w, "fp8", "bias", "alibi", "v_dim")
    lengths = (x.cu_seqlens, x.cu_seqlens, max(w.query_lengths), max(w.lengths))
    left, right = w.window
    causal = w.window == (-1, 0)
    band = {} if left < 0 else {"window_size_left": left, "window_size_right": right}

    def forward() -> tuple[Tensor, ...]:
        return torch.ops.aten._flash_attention_forward(x.q, x.k, x.v, *lengths, w.dropout, causal, False, **band)

    def backward(deterministic: bool) -> Step:
        out, lse, *rng, _ = forward()

        def step() -> tuple[Tensor, ...]:
            torch.use_deterministic_algorithms(deterministic)
            try:
                return torch.ops.aten._flash_attention_backward(
                    x.d_out, x.q, x.k, x.v, out, lse, *lengths, w.dropout, causal, *rng, **band
                )
            finally:
                torch.use_deterministic_algorithms(False)

        return step

    torch.utils.deterministic.fill_uninitialized_memory = False
    return lambda: forward()[:1], backward


def fa3(w: Workload, x: Inputs) -> Prepared:
    """FlashAttention-3, where it is installed."""
    import flash_attn_interface as fa

    refuse(w, "bias", "alibi", "dropout")
    causal = w.window == (-1, 0)
    mask = {"causal": causal, "window_size": (-1, -1) if causal else w.window}

    def attend(q: Tensor, k: Tensor, v: Tensor, _bias: None, _sinks: None, deterministic: bool) -> Tensor:
        if w.packed:
            lengths = (x.cu_seqlens, x.cu_seqlens, max(w.lengths), max(w.lengths))
            return fa.flash_attn_varlen_func(q, k, v, *lengths, deterministic=deterministic, **mask)
        return fa.flash_attn_func(q, k, v, deterministic=deterministic, num_splits=int(w.train), **mask)

    if w.dtype == "fp8":
        return lambda: (attend(x.q, x.k, x.v, None, None, False),), lambda _: refuse(w, "fp8")
    return through_autograd(w, replace(x, sinks=None), attend)


def flex(w: Workload, x: Inputs) -> Prepared:
    """PyTorch's FlexAttention, compiled, with its block mask built ahead."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    refuse(w, "fp8", "dropout")
    torch._dynamo.reset()
    torch._functorch.config.donated_buffer = False
    left, right = w.window
    n_q, n_kv = (t.shape[-3] for t in (x.q, x.k))
    document = torch.repeat_interleave(x.cu_seqlens.diff()) if w.packed else None

    def visible(_b: Tensor, _h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        ahead = j - (i + n_kv - n_q)
        seen = (ahead >= (-left if left >= 0 else -n_kv)) & (ahead <= (right if right >= 0 else n_kv))
        return seen & (document[i] == document[j]) if w.packed else seen

    masked = w.packed or w.window != (-1, -1)
    blocks = torch.compile(create_block_mask)(visible, None, None, n_q, n_kv) if masked else None
    compiled = torch.compile(flex_attention, dynamic=False)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, _sinks: None, _deterministic: bool) -> Tensor:
        def score(s: Tensor, _b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            s = s + bias[0, h, i, j] if w.bias else s
            return s - x.slopes[h] * (i - j).abs() if w.alibi else s

        q, k, v = ((t[None] if w.packed else t).transpose(1, 2) for t in (q, k, v))
        out = compiled(q, k, v, score_mod=score, block_mask=blocks, enable_gqa=True).transpose(1, 2)
        return out.squeeze(0) if w.packed else out

    def backward(deterministic: bool) -> Step:
        if deterministic and w.bias:
            raise NotImplementedError("the bias gradient is summed with atomics")
        return any_backward(deterministic)

    forward, any_backward = through_autograd(w, replace(x, sinks=None), attend)
    return forward, backward


CONTENDERS = {"swath": ours, "cudnn": cudnn, "fa3": fa3, "fa2": fa2, "flex": flex}
