"""How a client wants its tensors shaped, where that is little more than a view of what `attention` takes and gives.

Each view that autograd sees costs microseconds of host time. So the extension takes these forms as they are, and the
views below serve only the other ways to the library.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from swath._request import Inputs

# Flags, as in src/bindings/forms.hpp.
PLAIN = 0
FLAT_HEADS = 1  # out is [..., head * dim]
HEADS_FIRST = 2  # q, k and v are [batch, head, token, dim], while out is [batch, token, head, dim]
PACKED_BATCH = 4  # with HEADS_FIRST: they have a batch of 1 that holds packed sequences
SUMMED_LENGTHS = 8  # seqlens_q and seqlens_kv are [batch + 1] running sums of the lengths
HEADS_FIRST_PACKED = HEADS_FIRST | PACKED_BATCH


def differences(of_q: Any, of_kv: Any) -> tuple[Any, Any]:
    """Lengths from their sums. Sides that share one tensor still do."""
    seqlens_q = None if of_q is None else of_q.diff()
    return seqlens_q, seqlens_q if of_kv is of_q else None if of_kv is None else of_kv.diff()


def plain_inputs(form: int, inputs: Sequence[Any]) -> tuple[Any, ...]:
    if form & SUMMED_LENGTHS:
        named = Inputs(*inputs)
        seqlens_q, seqlens_kv = differences(named.seqlens_q, named.seqlens_kv)
        inputs = named._replace(seqlens_q=seqlens_q, seqlens_kv=seqlens_kv)
    if not form & HEADS_FIRST:
        return tuple(inputs)
    return *(plain_out(form, tensor.transpose(1, 2)) for tensor in inputs[:3]), *inputs[3:]


def formed_gradients(form: int, gradients: Sequence[Any]) -> tuple[Any, ...]:
    if not form & HEADS_FIRST:
        return tuple(gradients)
    return *(formed_out(form, tensor).transpose(1, 2) for tensor in gradients[:3]), *gradients[3:]


def formed_out(form: int, out: Tensor) -> Tensor:
    if form & FLAT_HEADS:
        return out.flatten(-2)
    return out[None] if form & PACKED_BATCH else out


def plain_out(form: int, out: Any, v: Any = None) -> Any:
    if out is None:
        return None
    if form & FLAT_HEADS:
        return out.unflatten(-1, (out.shape[-1] // v.shape[-1], v.shape[-1]))
    return out[0] if form & PACKED_BATCH else out
