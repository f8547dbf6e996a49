"""The shapes in which the modules and transformers hand over tensors give the same bits as views of the plain call."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from harness.run import poisoned
from swath.torch import _forms, attention

assert_same = partial(assert_close, rtol=0, atol=0)
WATCHED = partial(FlopCounterMode, display=False)  # any mode sends a pass through the registered operator


@pytest.mark.parametrize("way", ["direct", "forward watched", "backward watched", "fp8"])
@pytest.mark.parametrize("form", [_forms.FLAT_HEADS, _forms.HEADS_FIRST, _forms.HEADS_FIRST_PACKED])
def test_a_form_is_a_view(form, way, backend, device):
    packed, flat = form == _forms.HEADS_FIRST_PACKED, form == _forms.FLAT_HEADS
    batch, random = 1 if packed else 2, partial(torch.randn, dtype=torch.bfloat16, device=device)
    shapes = (9, 4, 64), (11, 2, 64), (11, 2, 64)
    qkv = [random(batch, *((s, h) if flat else (h, s)), d, requires_grad=True) for s, h, d in shapes]
    options = {"causal": True, "fp8": way == "fp8", "backend": backend}
    if packed:
        starts = torch.tensor([[0, 4, 9], [0, 6, 11]], device=device)
        options |= {"cu_seqlens_q": starts[0], "cu_seqlens_kv": starts[1]}
    plain = [tensor if flat else tensor.transpose(1, 2) for tensor in qkv]
    want = attention(*(tensor[0] if packed else tensor for tensor in plain), **options)
    want = want.flatten(2) if flat else want.view(batch, 9, 4, 64)

    with WATCHED() if way == "forward watched" else nullcontext():
        got = attention(*qkv, _form=form, **options)
    d_out = random(*want.shape, 2)[..., 0]  # no stride is 1
    with WATCHED() if way == "backward watched" else nullcontext():
        gradients = torch.autograd.grad(got, qkv, d_out)
    assert_same((got, gradients), (want, torch.autograd.grad(want, qkv, d_out)))
    with torch.no_grad():
        assert_same(attention(*qkv, _form=form, **options), want)


@pytest.mark.parametrize("way", ["direct", "forward watched", "backward watched", "fp8"])
@pytest.mark.parametrize("packed", [False, True])
def test_summed_lengths(packed, way, backend, device):
    shape = (20, 2, 64) if packed else (2, 10, 2, 64)
    *qkv, d_out = (torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True) for _ in range(4))
    starts, sums_q, sums_kv = torch.tensor([[0, 0, 0], [10, 4, 9], [20, 11, 14]], device=device).T
    options = {"causal": True, "fp8": way == "fp8", "backend": backend}
    if packed:
        options |= {"cu_seqlens_q": starts, "cu_seqlens_kv": starts}
    want = attention(*qkv, seqlens_q=sums_q.diff(), seqlens_kv=sums_kv.diff(), **options)

    with WATCHED() if way == "forward watched" else nullcontext():
        got = attention(*qkv, seqlens_q=sums_q, seqlens_kv=sums_kv.int(), _form=_forms.SUMMED_LENGTHS, **options)
    with WATCHED() if way == "backward watched" else nullcontext():
        gradients = torch.autograd.grad(got, qkv, d_out)
    assert_same((got, gradients), (want, torch.autograd.grad(want, qkv, d_out)))


@pytest.mark.parametrize("mode", [nullcontext, poisoned])
def test_gradients_lie_as_their_inputs_and_own_their_memory(mode, backend, device):
    random = partial(torch.randn, dtype=torch.bfloat16, device=device, requires_grad=True)
    qkv = (
        random(5, 2, 3, 64).transpose(0, 1),
        random(2, 3, 7, 128)[..., :64].transpose(1, 2),
        random(2, 7, 1, 64).expand(2, 7, 3, 64),
    )
    with mode():
        out = attention(*qkv, backend=backend)
        gradients = torch.autograd.grad(out, qkv, torch.ones_like(out))
    assert out.is_contiguous()
    for gradient, tensor in zip(gradients, qkv, strict=True):
        assert gradient.stride() == torch.empty_like(tensor).stride()
        assert gradient.untyped_storage().nbytes() == gradient.nbytes
