"""Small inputs whose results are known by formula, of the kinds that break attention kernels.

Unless a test says otherwise, Q is 0, so that all visible keys weigh the same, and V[j] = j, so that the output is the
mean index of the visible keys: a wrong mask shows as a wrong number. The output's gradient is 1.
"""

from functools import partial
from math import log
from types import SimpleNamespace

import pytest
import torch
from torch import inf, nan

import swath.torch
from harness.compare import assert_same_bits, assert_values
from harness.run import poisoned
from swath._request import Inputs, Options

features = pytest.mark.features


@pytest.fixture
def flat(device):
    def make(queries, keys=None, dtype=torch.bfloat16):
        keys = queries if keys is None else keys
        like = {"dtype": dtype, "device": device}
        ramp = torch.arange(keys, **like)[None, :, None, None].repeat(1, 1, 1, 64)
        return torch.zeros(1, queries, 1, 64, **like), torch.randn(1, keys, 1, 64, **like), ramp

    return make


@pytest.fixture
def ints(device):
    return lambda *values: torch.tensor(values, dtype=torch.int32, device=device)


@pytest.fixture
def attend(backend):
    def call(q, k, v, d_out=None, **options):
        leaves = {"q": q, "k": k, "v": v} | {name: options.pop(name) for name in ("bias", "sinks") if name in options}
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in leaves.items()}
        with poisoned():
            out, lse = swath.torch.attention(**leaves, **options, return_lse=True, backend=backend)
            grads = torch.autograd.grad(out, list(leaves.values()), torch.ones_like(out) if d_out is None else d_out)
        grads = {f"d_{name}": grad for name, grad in zip(leaves, grads, strict=True)}
        return SimpleNamespace(out=out.detach(), lse=lse.detach(), **grads)

    return call


def expect(results, **wanted):
    """A list gives one value for each row."""
    for name, want in wanted.items():
        values = torch.tensor(want, dtype=torch.float64)
        assert_values(
            getattr(results, name), values if name == "lse" or not values.ndim else values[:, None, None], name
        )


def assert_finite(results):
    assert [name for name, tensor in vars(results).items() if not tensor.isfinite().all()] == []


@features
def test_empty_row(attend, flat, device):
    mask = torch.zeros(8, 8, dtype=torch.bool, device=device)
    mask[:4, :4] = True
    got = attend(*flat(8), mask=mask)
    expect(got, out=[1.5] * 4 + [0] * 4, lse=[log(4)] * 4 + [-inf] * 4, d_v=[1] * 4 + [0] * 4)
    assert_values(got.d_q[0, 4:], 0)


def test_empty_sequence(attend, flat, ints):
    got = attend(*(t[0] for t in flat(4, 3)), cu_seqlens_q=ints(0, 2, 4), cu_seqlens_kv=ints(0, 0, 3))
    expect(got, out=[0, 0, 1, 1], lse=[-inf, -inf, log(3), log(3)], d_v=2 / 3)
    assert_values(got.d_q[:2], 0)


def test_empty_batch(attend, flat, ints):
    q, k, v = flat(4)
    assert attend(q[:0], k[:0], v[:0]).out.shape == (0, 4, 1, 64)
    assert attend(q[0, :0], k[0, :0], v[0, :0], cu_seqlens_q=ints(0), cu_seqlens_kv=ints(0)).lse.shape == (1, 0)


@pytest.mark.parametrize("junk", [nan, inf])
def test_unused_cache_slots(attend, flat, ints, junk):
    q, k, v = flat(1, 128)
    k[:, 5:] = v[:, 5:] = junk
    expect(attend(q, k, v, seqlens_kv=ints(5)), out=2, lse=log(5), d_v=[0.2] * 5 + [0] * 123, d_k=0)


@pytest.mark.parametrize("gaps", [False, True])
def test_padding_is_written(attend, ints, device, gaps):
    real = [0, 1, 2, 6, 7, 8, 9, 10] if gaps else list(range(8))
    padding = [row for row in range(16) if row not in real]
    tensors = torch.randn(4, 16, 1, 64, dtype=torch.bfloat16, device=device)
    tensors[:, padding] = nan
    tight = {"cu_seqlens_q": ints(0, 3, 8), "cu_seqlens_kv": ints(0, 3, 8)}
    slots = {"cu_seqlens_q": ints(0, 6, 13), "cu_seqlens_kv": ints(0, 6, 13)}
    got = vars(attend(*tensors, **(slots | {"seqlens_q": ints(3, 5), "seqlens_kv": ints(3, 5)} if gaps else tight)))
    want = vars(attend(*tensors[:, real], **tight))
    assert_values(got["lse"][:, padding], -inf, "lse")
    for name in ("out", "d_q", "d_k", "d_v"):
        assert_values(got[name][padding], 0, name)
        assert_values(got[name][real], want[name], name)


@features
def test_mask_selects_rather_than_adds(attend, flat, device):
    q, k, v = flat(4)
    k[:, 3] = nan
    expect(attend(q, k, v, mask=torch.arange(4, device=device) < 3), out=1)


@features
def test_partial_last_tile(attend, flat, device):
    index = torch.arange(129.0, device=device)
    got = attend(*flat(129), causal=True, bias=(index[:, None] - index).bfloat16())
    assert_values(got.out[0, 128], 0.58198)
    assert_finite(got)


@pytest.mark.parametrize("multiple", [3, 5, 7])
def test_huge_logits(backend, flat, multiple):
    q, _, v = flat(2)
    q.fill_(multiple * 2**15)
    assert_values(swath.torch.attention(q, q, v, backend=backend), 0.5)


@features
def test_huge_logits_with_alibi(backend, flat, device):
    q, k, v = flat(256, dtype=torch.float16)
    q[...], k[...], k[:, 0] = 8192, 0, 8192
    slopes = torch.tensor([0.84], device=device)
    assert_values(swath.torch.attention(q, k, v + 1, causal=True, alibi_slopes=slopes, backend=backend), 1)


@features
@pytest.mark.parametrize("shift", [-16, 16])
def test_alibi_in_a_piece_of_a_longer_sequence(backend, flat, device, shift):
    """Context parallelism moves ALiBi's diagonal off the window's, so a causal piece may have keys on both sides."""
    options = Options(window=(-1, 0), diagonal="top_left", alibi_shift=shift, backend=backend)
    inputs = Inputs(*flat(128), alibi_slopes=torch.tensor([0.25], device=device))
    lse = swath._native.torch_forward(tuple(inputs), tuple(options), False, True, 0, True)[1]
    ahead = torch.arange(128.0) - torch.arange(128.0)[:, None]
    assert_values(lse, (-0.25 * (ahead - shift).abs()).masked_fill(ahead > 0, -inf).logsumexp(-1).double(), "lse")


@pytest.mark.parametrize("logit", [-29952, 1024, 29952])
def test_large_equal_logits(attend, flat, logit):
    q, k, v = flat(8)
    q[..., 0], k[...] = 8, 0
    k[..., 0] = logit
    got = attend(q, k, v)
    expect(got, out=3.5, lse=logit + log(8), d_v=1)
    assert_finite(got)


@features
def test_extreme_bias(attend, flat, device):
    bias = torch.zeros(2, 256, device=device)
    bias[0, :128] = bias[1] = torch.finfo(torch.float32).min
    out = attend(*flat(2, 256, torch.float16), bias=bias).out
    assert_values(out[0, 0], 191.5)
    assert out.isfinite().all()
    got = attend(*flat(2, 256, torch.float16), bias=bias.masked_fill(bias < 0, -inf))
    expect(got, out=[191.5, 0], lse=[log(128), -inf], d_v=[0] * 128 + [1 / 128] * 128)


@pytest.mark.parametrize("window", [(2, 0), (0, 0), (1, 2), (0, 3)])
def test_both_ends_of_the_window(attend, flat, window):
    spans = [(max(i - window[0], 0), min(i + window[1], 7)) for i in range(8)]
    got = attend(*flat(8), window=window)
    expect(got, out=[(a + b) / 2 for a, b in spans], lse=[log(b - a + 1) for a, b in spans])


def test_right_bound_holds_in_the_backward_pass(attend, flat):
    q, k, v = flat(8)
    d_out = torch.zeros_like(q)
    d_out[:, 3] = 1
    expect(attend(q, k, v, d_out, window=(2, 0)), d_v=[0, 1 / 3, 1 / 3, 1 / 3, 0, 0, 0, 0])


@pytest.mark.parametrize(
    "spelling",
    [
        {"causal": True},
        {"causal": True, "window": (None, None)},
        {"causal": True, "diagonal": "top_left"},
        *({"window": (left, 0)} for left in (None, -1, 7, 1000, 2**31, 2**62)),
    ],
    ids=str,
)
def test_every_spelling_of_causal(attend, flat, spelling):
    expect(attend(*flat(8), **spelling), out=[i / 2 for i in range(8)])


@features
def test_sink_and_its_gradient(attend, flat, device):
    sinks = torch.zeros(1, device=device)
    q, k, v = flat(1, 3)
    d_out = torch.zeros_like(q)
    d_out[..., 0] = 1
    expect(attend(q, k, v.fill_(1), d_out, sinks=sinks), out=0.75, lse=log(4), d_sinks=-0.1875)
    expect(attend(*flat(1, 0), d_out, sinks=sinks), out=0, lse=0, d_sinks=0)


@pytest.mark.large
@pytest.mark.parametrize("role", ["d_out", "v"])
def test_offsets_past_32_bits(attend, flat, ints, device, role):
    q, k, v = (t[0] for t in flat(4))
    tensors = {"v": v % 2, "d_out": torch.ones_like(q)}
    far = torch.empty_strided((4, 1, 64), (2**30, 64, 1), dtype=q.dtype, device=device)  # only 4 rows are touched
    tensors[role] = far.copy_(tensors[role])
    expect(attend(q, k, **tensors, cu_seqlens_q=ints(0, 2, 4), cu_seqlens_kv=ints(0, 2, 4)), out=0.5, d_v=1)


@pytest.mark.large
@pytest.mark.parametrize("axis", ["batch", "heads", "packed"])
def test_more_than_65535(attend, flat, device, axis):
    count, options = 65537, {}
    tensors = [t[..., :8].repeat((1, 1, count, 1) if axis == "heads" else (count, 1, 1, 1)) for t in flat(2)]
    if axis == "packed":
        tensors = [t.flatten(0, 1) for t in tensors]
        options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), 2 * torch.arange(count + 1, device=device))
    expect(attend(*tensors, **options), out=0.5, d_v=1, lse=log(2))


@pytest.mark.parametrize("view", ["transposed", "sliced", "broadcast"])
def test_any_view_of_the_output_gradient(attend, device, view):
    like = {"dtype": torch.bfloat16, "device": device}
    q, k, v = torch.randn(3, 2, 17, 4, 64, **like)
    d_out = {
        "transposed": torch.randn(64, 4, 17, 2, **like).permute(3, 2, 1, 0),
        "sliced": torch.randn(2, 17, 4, 100, **like)[..., 3:67],
        "broadcast": torch.randn((), **like).expand(2, 17, 4, 64),
    }[view]
    assert_same_bits(vars(attend(q, k, v, d_out)), vars(attend(q, k, v, d_out.contiguous())))


@pytest.mark.parametrize("axis", range(4))
def test_inputs_with_stride_zero(attend, device, axis):
    tensors = torch.randn(4, 2, 17, 4, 64, dtype=torch.bfloat16, device=device)
    q, k, v, d_out = (t.narrow(axis, 0, 1).expand_as(t) for t in tensors)
    assert_same_bits(vars(attend(q, k, v, d_out)), vars(attend(*(t.contiguous() for t in (q, k, v, d_out)))))


@pytest.mark.parametrize("which", range(4), ids=["q", "k", "v", "d_out"])
def test_odd_alignment(attend, flat, which):
    tensors = [*flat(16), flat(16)[0] + 1]
    tensors[which] = tensors[which].new_empty(16 * 64 + 1)[1:].view(1, 16, 1, 64).copy_(tensors[which])
    expect(attend(*tensors), out=7.5, d_v=1)


def masked_step(q, k, v, d_out, mask, backend):
    leaves = [t.detach().requires_grad_() for t in (q, k, v)]
    out = swath.torch.attention(*leaves, mask=mask, backend=backend)
    return dict(enumerate([out.detach(), *torch.autograd.grad(out, leaves, d_out)]))


@features
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_tiles_that_a_mask_hides_are_not_computed(backend, device, dim):
    """If they were, their NaN would show, even with a weight of 0."""
    if backend == "portable":
        pytest.skip("it computes them")
    q, d_out = torch.randn(2, 1, 64, 2, dim, dtype=torch.bfloat16, device=device)
    k, v = torch.randn(2, 1, 4500, 1, dim, dtype=torch.bfloat16, device=device)
    key = torch.arange(4500, device=device)
    visible = (key < 100) | (key // 128 == 17) | (key > 4400)
    hidden = ~torch.isin(key // 128, key[visible] // 128)[:, None, None]

    step = partial(masked_step, q, d_out=d_out, mask=visible.expand(64, -1), backend=backend)
    assert_same_bits(step(k.masked_fill(hidden, nan), v.masked_fill(hidden, nan)), step(k, v))


@features
@pytest.mark.parametrize("shape", [(1, 1, 200, 330), (2, 4, 1, 330), (1, 4, 200, 1)], ids=str)
def test_an_expanded_mask_is_like_its_copy(backend, device, shape):
    q, d_out = torch.randn(2, 2, 200, 4, 64, dtype=torch.bfloat16, device=device)
    k, v = torch.randn(2, 2, 330, 2, 64, dtype=torch.bfloat16, device=device)
    mask = torch.rand(shape, device=device) > 0.3
    mask[..., 64:192] = False

    step = partial(masked_step, q, k, v, d_out, backend=backend)
    expanded = mask.expand(2, 4, 200, 330)
    assert_same_bits(step(expanded), step(expanded.contiguous()))
