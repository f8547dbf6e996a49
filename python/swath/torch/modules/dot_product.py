"""Transformer Engine's `DotProductAttention`."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from swath._request import Window
from swath.torch import _eager, parallel
from swath.torch._arguments import (
    QKV_FORMATS,
    default_device,
    exact_quotient,
    expect_choice,
    expect_count,
    expect_tensor,
    refuse,
)
from swath.torch._attention import attention
from swath.torch._cache import InferenceParams
from swath.torch._forms import SUMMED_LENGTHS, differences
from swath.torch.modules import fp8, masks
from swath.torch.modules.base import FAULTS, AttentionMask, CallOptions, RngTracker, forked_rng, mark_split
from swath.torch.modules.tensor_parallel import TensorParallel
from swath.torch.parallel._ranks import Ranks

BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


def default_slopes(heads: int) -> Tensor:
    """ALiBi's geometric series over the largest power of two heads; further heads fall between its first terms."""
    power = 1 << (heads.bit_length() - 1)
    exponents = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return torch.tensor([2 ** (-4 * exponent / power) for exponent in exponents], dtype=torch.float32, device="cpu")


def _unstack(
    separate: list[Tensor | None], qkv_layer: Tensor | None, kv_layer: Tensor | None, axis: int
) -> list[Tensor]:
    given = [tensor for tensor in separate if tensor is not None]
    for name, stack in (("qkv_layer", qkv_layer), ("kv_layer", kv_layer)):
        if stack is not None and expect_tensor(name, stack).ndim < 4:
            raise ValueError(f"{name} has shape {list(stack.shape)}; expected an axis more than query_layer would have")
    expect_choice("qkv_interleave_dim", axis, (-3, -2))
    if qkv_layer is not None and kv_layer is None and not given and qkv_layer.shape[axis] == 3:
        return list(qkv_layer.unbind(axis))
    only_query = len(given) == 1 and separate[0] is not None
    if kv_layer is not None and qkv_layer is None and only_query and kv_layer.shape[axis] == 2:
        return [*given, *kv_layer.unbind(axis)]
    raise ValueError(
        "expected query_layer, key_layer and value_layer; or query_layer and a kv_layer that stacks 2 tensors; "
        f"or a qkv_layer that stacks 3, on axis {axis}"
    )


def _equal_lengths(q: Tensor, k: Tensor, keywords: dict[str, Any]) -> bool:
    return (
        q.shape[:-2] == k.shape[:-2]
        and keywords.get("seqlens_q") is keywords.get("seqlens_kv")
        and keywords.get("cu_seqlens_q") is keywords.get("cu_seqlens_kv")
    )


def _refuse_over_ranks(kind: masks.MaskType, options: CallOptions) -> None:
    refuse("a cache with context parallelism", inference_params=options.inference_params)
    if kind.padding and options.cu_seqlens_q is None and options.cu_seqlens_kv is None:
        refuse("padding masks with context parallelism; give cu_seqlens_q", attention_mask=options.attention_mask)


def _dropping(function: Callable[..., Any], rate: float, tracker: RngTracker | None, *qkv: Tensor, **more: Any) -> Any:
    with forked_rng(tracker):
        return function(*qkv, dropout_p=rate, **more)


class DotProductAttention(fp8.Scaled):
    """Attention with Transformer Engine's arguments. Heads are flattened in the result, and masks hide where True."""

    softmax_offset: Tensor | None

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: RngTracker | None = None,
        tp_group: object = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: object = None,
        cp_global_ranks: object = None,
        cp_stream: object = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.set_context_parallel_group(cp_group, cp_comm_type=cp_comm_type)
        expect_choice("qkv_format", qkv_format, QKV_FORMATS)
        expect_choice("attention_type", attention_type, ("self", "cross"))
        expect_choice("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        group = exact_quotient("num_attention_heads", num_attention_heads, "num_gqa_groups", groups)
        self.tensor_parallel = TensorParallel.of(tp_group, tp_size, sequence_parallel)
        kv_heads = exact_quotient("num_gqa_groups", groups, "tp_size", self.tensor_parallel.size)
        sizes = (kv_channels, kv_channels) if isinstance(kv_channels, int) else kv_channels
        dim, v_dim = (expect_count("kv_channels", size) for size in sizes)
        heads = kv_heads * group
        self._head_shapes = ((heads, dim), (kv_heads, dim), (kv_heads, v_dim))
        self._slopes = default_slopes(heads)
        self._rng_tracker = None if sequence_parallel else get_rng_state_tracker

        self.qkv_format = qkv_format
        self.attn_mask_type = masks.mask_type(attn_mask_type).name
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.attention_dropout = attention_dropout
        self.attention_type = attention_type
        self.layer_number = 1 if layer_number is None else layer_number
        self.softmax_scale = dim**-0.5 if softmax_scale is None else softmax_scale
        self.softmax_type, self.return_max_logit = softmax_type, return_max_logit
        self.deterministic = os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0") == "0"
        self.batch_invariant = False
        self.cp_verify = True
        self.softmax_offset = None
        if softmax_type == "learnable":
            self.softmax_offset = torch.nn.Parameter(torch.zeros(heads, device=default_device()))
            if self.tensor_parallel.size > 1:
                mark_split(self.softmax_offset, 0)
        elif softmax_type == "off-by-one":
            self.softmax_offset = torch.zeros(heads, device="cpu")

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: AttentionMask | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Window | None = None,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: InferenceParams | None = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        bf16_backward: bool = False,
        num_splits: int | None = 1,
        score_mod: object = None,
        score_mod_bprop: object = None,
        score_mod_tensors: object = None,
        score_mod_bprop_tensors: object = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        *,
        options: CallOptions | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns the output, or with `return_max_logit` a pair. `options` is how an enclosing module calls it."""
        if score_mod or score_mod_bprop or score_mod_tensors or score_mod_bprop_tensors:
            refuse(
                "score modification",
                score_mod=score_mod,
                score_mod_bprop=score_mod_bprop,
                score_mod_tensors=score_mod_tensors,
                score_mod_bprop_tensors=score_mod_bprop_tensors,
            )
        if fp8_output and fp8.context.recipe is not None:
            refuse("results in FP8", fp8_output=fp8_output)
        q, k, v = query_layer, key_layer, value_layer
        if q is None or k is None or v is None or qkv_layer is not None or kv_layer is not None:
            q, k, v = _unstack([q, k, v], qkv_layer, kv_layer, qkv_interleave_dim)
        if options is None:
            options = CallOptions()  # keywords would take twice the host time
            options.inference_params, options.qkv_format = inference_params, qkv_format
            options.attention_mask, options.attn_mask_type = attention_mask, attn_mask_type
            options.window_size, options.bottom_right_diagonal = window_size, bottom_right_diagonal
            options.core_attention_bias_type = core_attention_bias_type
            options.core_attention_bias, options.alibi_slopes = core_attention_bias, alibi_slopes
            options.cu_seqlens_q, options.cu_seqlens_q_padded = cu_seqlens_q, cu_seqlens_q_padded
            options.cu_seqlens_kv, options.cu_seqlens_kv_padded = cu_seqlens_kv, cu_seqlens_kv_padded
            options.max_seqlen_q, options.max_seqlen_kv = max_seqlen_q, max_seqlen_kv
        out, max_logit = self.attend(q, k, v, options, self.cp_group)
        return out if max_logit is None else (out, max_logit.to(out.dtype))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, options: CallOptions, cp_group: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, if the module returns it, the float32 `max_logit`."""
        function = attention if cp_group is None else self._over_ranks(cp_group)
        try:
            qkv_format = self.qkv_format if options.qkv_format is None else options.qkv_format
            self._check_shapes(q, k, v, qkv_format)
            kind = masks.mask_type(self.attn_mask_type if options.attn_mask_type is None else options.attn_mask_type)
            window = self.window_size if options.window_size is None else options.window_size
            if function is not attention:
                _refuse_over_ranks(kind, options)
            seen = masks.visibility(kind, options, qkv_format, q, k, self.attention_type == "self")
            layout = "sbhd" if qkv_format == "sbhd" else "bshd"
            mask, key_range, starts_q, starts_kv, seqlens_q, seqlens_kv, longest_q, longest_kv, form = seen
            if cp_group is None and type(window) is not list and self._is_plain(options):
                # In the order of Inputs and Options.
                inputs = (q, k, v, None, None, mask, key_range, None, starts_q, starts_kv, seqlens_q, seqlens_kv)
                settings = (layout, kind.causal, window, masks.diagonal(kind, None, False, False), self.softmax_scale,
                            None, 0.0, longest_q, longest_kv, True, self.batch_invariant, None, 0, None)  # fmt: skip
                return _eager.forward(inputs, settings, False, False, form)[0], None

            keywords = {"layout": layout, "causal": kind.causal, "window": window, "scale": self.softmax_scale,
                        "mask": mask, "key_range": key_range, "cu_seqlens_q": starts_q, "cu_seqlens_kv": starts_kv,
                        "seqlens_q": seqlens_q, "seqlens_kv": seqlens_kv,
                        "max_seqlen_q": longest_q, "max_seqlen_kv": longest_kv}  # fmt: skip
            if function is attention:
                keywords["_form"] = form
            elif form & SUMMED_LENGTHS:
                keywords["seqlens_q"], keywords["seqlens_kv"] = differences(seqlens_q, seqlens_kv)
            k, v = self._add_the_rest(keywords, q, k, v, options, qkv_format, kind)
        except FAULTS:
            self.explain_fault(cp_group, options, query_layer=q, key_layer=k, value_layer=v)
            raise
        if self.attention_dropout and self.training:
            function = partial(_dropping, function, self.attention_dropout, self._rng_tracker)
        try:
            result = function(q, k, v, **keywords)
        except FAULTS:
            options.expect_types()
            raise
        out, max_logit = result if self.return_max_logit else (result, None)
        return out if "_form" in keywords else out.flatten(-2), max_logit

    def _is_plain(self, options: CallOptions) -> bool:
        """Whether `_add_the_rest` and `attention` would have nothing to do. They take a third of our host time."""
        return (
            options.inference_params is None
            and options.core_attention_bias is None
            and options.alibi_slopes is None
            and options.core_attention_bias_type == "no_bias"
            and options.bottom_right_diagonal is None
            and self.bottom_right_diagonal is None
            and self.softmax_type == "vanilla"
            and fp8.context.recipe is None
            and self.latest_recipe is None
            and self.deterministic
            and type(self.softmax_scale) is float
            and not (self.return_max_logit or (self.attention_dropout and self.training) or _is_any_autocast_enabled())
        )

    def explain_fault(self, cp_group: Any, options: CallOptions, **tensors: Tensor) -> None:
        """Tells other ranks not to wait, and names an argument of the wrong type, which a valid call is spared."""
        if cp_group is not None and self.cp_verify:
            Ranks(cp_group).report_fault(next(iter(tensors.values())))
        for name, tensor in tensors.items():
            expect_tensor(name, tensor)
        options.expect_types()

    def _add_the_rest(
        self,
        keywords: dict[str, Any],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: CallOptions,
        qkv_format: str,
        kind: masks.MaskType,
    ) -> tuple[Tensor, Tensor]:
        """Completes the keywords of `attention`, and gives its keys and values. Each keyword costs host time."""
        cache = options.inference_params
        if cache is not None:
            cache.admit(self, self.layer_number, keywords["window"])
            keywords |= cache.append(self.layer_number, k, v, qkv_format)
            k, v = cache.pages(self.layer_number)
            if fp8.context.recipe is not None and k.itemsize > 1 and cache.window_left < 0:
                # 16-bit pages cannot be cast where they lie, so each step casts a copy.
                table = keywords.pop("page_table")
                k, v = (pages[table].flatten(1, 2).movedim(1, 0 if qkv_format == "sbhd" else 1) for pages in (k, v))
        flag = self.bottom_right_diagonal if options.bottom_right_diagonal is None else options.bottom_right_diagonal
        equal_lengths = flag is not None and _equal_lengths(q, k, keywords)
        keywords["diagonal"] = masks.diagonal(kind, flag, equal_lengths, cache is not None)
        has_bias = options.core_attention_bias is not None or options.alibi_slopes is not None
        if has_bias or options.core_attention_bias_type != "no_bias":
            self._add_bias(keywords, options, q)
        if self.softmax_type == "off-by-one":
            keywords["sinks"] = self._constant("softmax_offset", q.device)
        elif (sinks := self.softmax_offset) is not None:
            keywords["sinks"] = sinks if sinks.device == q.device else sinks.to(q.device)
        if fp8.context.recipe is not None or self.latest_recipe is not None:
            keywords["fp8"] = self.fp8_argument(q.device)
        if self.return_max_logit:
            keywords["return_max_logit"] = True
        if self.batch_invariant or not self.deterministic:
            keywords |= {"deterministic": self.deterministic, "batch_invariant": self.batch_invariant}
        return k, v

    def _over_ranks(self, cp_group: Any) -> Callable[..., Any]:
        if Ranks(cp_group).size == 1:
            return attention
        return partial(parallel.attention, group=cp_group, mode=self.cp_comm_type, verify=self.cp_verify)

    def _check_shapes(self, q: Tensor, k: Tensor, v: Tensor, qkv_format: str) -> None:
        of_q, of_v = q.shape, v.shape
        (heads, dim), _, (kv_heads, v_dim) = self._head_shapes
        ranks_fit = qkv_format in QKV_FORMATS and len(of_q) == k.ndim == len(of_v) == len(qkv_format)
        if ranks_fit and of_q[-2] == heads and of_v[-2] == kv_heads and of_q[-1] == dim and of_v[-1] == v_dim:
            return  # the library checks that the rest agrees with these
        expect_choice("qkv_format", qkv_format, QKV_FORMATS)
        names = ("query_layer", "key_layer", "value_layer")
        for name, shape, (heads, dim) in zip(names, (of_q, k.shape, of_v), self._head_shapes, strict=True):
            if len(shape) != len(qkv_format) or shape[-2:] != (heads, dim):
                raise ValueError(f"{name} has shape {list(shape)}; expected {qkv_format!r} with {heads} heads of {dim}")

    def _add_bias(self, keywords: dict[str, Any], options: CallOptions, q: Tensor) -> None:
        kind, bias, slopes = options.core_attention_bias_type, options.core_attention_bias, options.alibi_slopes
        expect_choice("core_attention_bias_type", kind, BIAS_TYPES)
        if (bias is not None) != kind.endswith("scale_bias"):
            wanted = "a core_attention_bias" if bias is None else "no core_attention_bias"
            raise ValueError(f"core_attention_bias_type is {kind!r}; expected {wanted} with it")
        if slopes is not None and kind != "alibi":
            raise ValueError(f"alibi_slopes is given and core_attention_bias_type is {kind!r}; expected 'alibi'")
        if bias is not None:
            keywords["bias"] = bias.float() * self.softmax_scale if kind == "pre_scale_bias" else bias
            return
        keywords["alibi_slopes"] = self._constant("_slopes", q.device) if slopes is None else slopes

    def _constant(self, name: str, device: torch.device) -> Any:
        """Not a buffer: no checkpoint has it, so a module made on the meta device would lose its values."""
        if getattr(self, name).device != device:
            with torch.inference_mode(False):  # it is kept, perhaps for training
                setattr(self, name, getattr(self, name).to(device))
        return getattr(self, name)
