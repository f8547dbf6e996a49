"""What the modules share: the options of a call, their groups of ranks, and checkpoint loading."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, get_args

import torch
from torch import Tensor

from swath._plan import Mode
from swath._request import Window
from swath.torch._arguments import expect_choice, expect_tensor, name_of
from swath.torch._cache import InferenceParams
from swath.torch.modules.tensor_parallel import TensorParallel

AttentionMask = Tensor | tuple[Tensor, Tensor]
RngTracker = Callable[[], Any]
FAULTS = (AttributeError, TypeError, ValueError)  # what a wrong argument may raise


def _expect_sums(name: str, sums: Tensor) -> None:
    """The library checks this too, but knows these tensors by other names."""
    if sums.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has type {name_of(sums.dtype)}; expected int32 or int64")
    if sums.ndim != 1:
        raise ValueError(f"{name} has shape {list(sums.shape)}; expected [batch + 1]")


@dataclass(slots=True)
class CallOptions:
    """The arguments of one forward call. They travel in this form from the outermost module to the kernel's call.

    The positional fields are those that end the signatures of `MultiheadAttention` and `TransformerLayer`.
    """

    is_first_microbatch: bool | None = None
    checkpoint_core_attention: bool = False
    inference_params: InferenceParams | None = None
    rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None
    core_attention_bias_type: str = "no_bias"
    core_attention_bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_kv: Tensor | None = None
    cu_seqlens_q_padded: Tensor | None = None
    cu_seqlens_kv_padded: Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_kv: int | None = None
    fast_zero_fill: bool = True
    pad_between_seqs: bool | None = None
    _: KW_ONLY
    attention_mask: AttentionMask | None = None
    attn_mask_type: str | None = None
    window_size: Window | None = None
    bottom_right_diagonal: bool | None = None
    qkv_format: str | None = None

    def expect_types(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is None:
                continue
            if (
                field.name in ("attention_mask", "rotary_pos_emb")
                and isinstance(value, tuple | list)
                and len(value) == 2
            ):
                for tensor in value:
                    expect_tensor(field.name, tensor)
            elif field.name.startswith("cu_seqlens"):
                _expect_sums(field.name, expect_tensor(field.name, value))
            elif Tensor in (kinds := get_args(field.type) or (field.type,)):
                expect_tensor(field.name, value)
            elif kinds[0] in (str, InferenceParams) and not isinstance(value, kinds[0]):
                raise TypeError(f"{field.name} is of type {type(value).__name__}; expected {kinds[0].__name__}")


def forked_rng(tracker: RngTracker | None) -> AbstractContextManager[object]:
    return nullcontext() if tracker is None else tracker().fork()


class Split(torch.nn.Module):
    """A module whose weights or tokens may be split over tensor-parallel ranks."""

    tensor_parallel = TensorParallel()

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """For a module that was made with `tp_size` alone."""
        for module in self.modules():
            if isinstance(module, Split):
                module.tensor_parallel = module.tensor_parallel.over(tp_group)


class Module(Split):
    """Loads Transformer Engine's checkpoints. Their `_extra_state` entries are pickles, and are never read."""

    cp_group: Any = None
    cp_comm_type: Any = "p2p"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix) and key.endswith("_extra_state")]:
            del state_dict[key]  # from PyTorch's copy
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: object = None, cp_stream: object = None, cp_comm_type: str = "p2p"
    ) -> None:
        """Tokens are then this rank's, in dual-chunk order, here and in every module inside. None turns that off."""
        expect_choice("cp_comm_type", cp_comm_type, get_args(Mode))
        for module in self.modules():
            if isinstance(module, Module):
                module.cp_group, module.cp_comm_type = cp_group, cp_comm_type


def mark_split(parameter: Tensor, axis: int) -> None:
    """The attributes by which Megatron's optimisers and checkpoints know a rank's part of a weight."""
    vars(parameter).update(tensor_model_parallel=True, partition_dim=axis, partition_stride=1)
