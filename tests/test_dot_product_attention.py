"""`DotProductAttention` gives Transformer Engine's arguments their meanings, alone and as Megatron calls it."""

import inspect
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import swath.torch
from harness.backends import device_of, marks_of
from harness.megatron import AttnMaskType, core_attention
from harness.plain_layer import plain_attention
from harness.run import poisoned
from swath import flash
from swath._request import Options
from swath.torch import DotProductAttention
from swath.torch._padding import read_mask

HEADS, DIM, QUERIES, KEYS = 6, 8, 7, 10


def inputs(queries=QUERIES, keys=KEYS):
    shapes = [(queries, HEADS, DIM), (keys, 2, DIM), (keys, 2, 4)]
    return [torch.randn(2, *shape, requires_grad=True) for shape in shapes]


def module(**options):
    return DotProductAttention(HEADS, (DIM, 4), 2, **{"qkv_format": "bshd", "attention_type": "cross"} | options).cpu()


def plain(tensors, index, queries=slice(None), keys=slice(None), **options):
    q, k, v = (t[index, rows].double() for t, rows in zip(tensors, (queries, keys, keys), strict=True))
    return plain_attention(q, k, v, **options)


def assert_close(got, want):
    torch.testing.assert_close(got, want.float(), atol=1e-5, rtol=1e-5)


def hidden_after(lengths, rows):
    return (torch.arange(rows) >= torch.tensor(lengths)[:, None])[:, None, None]


@pytest.mark.parametrize("given_as", ["mask", "cu_seqlens"])
@pytest.mark.parametrize(
    ("attn_mask_type", "window_size", "flag", "window", "bottom_right"),
    [
        ("no_mask", None, None, (-1, -1), True),
        ("no_mask", (2, 1), None, (2, 1), True),
        ("no_mask", (-1, 0), False, (-1, 0), False),
        ("padding", (2, 1), None, (2, 1), True),
        ("padding", (2, -1), False, (2, -1), False),
        ("causal", (-1, -1), None, (-1, 0), False),
        ("causal", (2, 0), False, (2, 0), False),
        ("padding_causal", None, None, (-1, 0), False),
        ("causal,padding", None, None, (-1, 0), False),
        ("causal_bottom_right", (2, 0), True, (2, 0), True),
        ("padding_causal_bottom_right", None, None, (-1, 0), True),
    ],
)
def test_mask_types(attn_mask_type, window_size, flag, window, bottom_right, given_as):
    tensors, keywords, lengths = inputs(), {}, [(QUERIES, KEYS)] * 2
    if "padding" in attn_mask_type:
        lengths = [(3, 9), (6, 4)]
        keywords = {"attention_mask": (hidden_after([3, 6], QUERIES), hidden_after([9, 4], KEYS))}
        if given_as == "cu_seqlens":
            keywords = {"cu_seqlens_q": torch.tensor([0, 3, 9]), "cu_seqlens_kv": torch.tensor([0, 9, 13])}
    band = {"attn_mask_type": attn_mask_type, "window_size": window_size, "bottom_right_diagonal": flag}
    out = module(**band)(*tensors, **keywords)
    assert torch.equal(module()(*tensors, **keywords, **band), out)
    for index, (queries, keys) in enumerate(lengths):
        want, _ = plain(
            tensors, index, slice(queries), slice(keys), window=window, offset=(keys - queries) * bottom_right
        )
        assert_close(out[index, :queries], want)
        assert not out[index, queries:].any()


def test_padding_on_the_left_and_in_holes():
    tensors, tokens = inputs(KEYS), torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1, 0, 0]] * 2).bool()
    spoilt = [t.masked_fill(~tokens[..., None, None], torch.nan) for t in tensors]
    out = module(attn_mask_type="padding_causal", attention_type="self")(*spoilt, ~tokens[:, None, None])
    assert_close(out[1, tokens[1]], plain(tensors, 1, tokens[1], tokens[1], window=(-1, 0))[0])
    assert not out[~tokens].any()


@pytest.mark.parametrize(
    "device", [pytest.param(device_of(name), marks=marks_of(name)) for name in ("cpu", "portable")]
)
@pytest.mark.parametrize(("batch", "rows"), [(3, 1300), (700, 5), (2, 0), (0, 4)])
def test_the_library_reads_padding_as_the_operators_do(device, batch, rows):
    hidden = (torch.rand(rows, 1, 1, batch, device=device) > torch.rand(batch, device=device)).transpose(0, 3)
    with FlopCounterMode(display=False):  # any mode has to see operators
        want = read_mask(hidden, True, True)
    torch.testing.assert_close(read_mask(hidden, True, True), want, check_dtype=False, rtol=0, atol=0)


def test_a_padding_mask_may_change_in_place():
    attend, tensors, hidden = module(attn_mask_type="padding"), inputs(KEYS), hidden_after([3, 6], KEYS)
    first = attend(*tensors, hidden)
    hidden.copy_(hidden_after([8, 2], KEYS))
    assert torch.equal(attend(*tensors, hidden), attend(*tensors, hidden_after([8, 2], KEYS)))
    assert not torch.autograd.grad(first.sum(), tensors[1])[0][0, 3:].any()


@pytest.mark.parametrize("window_size", [(3, 0), [3, 0]])  # the short way, and through `attention`
def test_gaps_compile_whole(window_size):
    attend = module(qkv_format="thd", attn_mask_type="padding_causal", attention_type="self", window_size=window_size)
    tensors = [tensor[0] for tensor in inputs(KEYS)]
    gaps = {"cu_seqlens_q": torch.tensor([0, 3, 7]), "cu_seqlens_q_padded": torch.tensor([0, 5, 10])}
    outs = [each(*tensors, **gaps) for each in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True))]
    assert not outs[0][[3, 4, 9]].any()
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), tensors)) for out in outs), rtol=0, atol=0)


def test_arbitrary_mask_sinks_and_max_logit():
    tensors, hidden = inputs(), torch.rand(2, 1, QUERIES, KEYS) < 0.5
    attend = module(attn_mask_type="arbitrary", softmax_type="learnable", return_max_logit=True)
    sinks = torch.nn.init.normal_(attend.softmax_offset)
    out, max_logit = attend(*tensors, hidden)
    want, maxima = zip(*(plain(tensors, b, hidden=hidden[b], sinks=sinks) for b in range(2)), strict=True)
    assert_close(out, torch.stack(want))
    assert_close(max_logit, torch.maximum(*maxima))
    assert_close(*(torch.autograd.grad(result.sum(), sinks)[0] for result in (out, torch.stack(want))))


@pytest.mark.parametrize(("kind", "factor"), [("post_scale_bias", 1), ("pre_scale_bias", DIM**-0.5)])
def test_bias(kind, factor):
    tensors, bias = inputs(), torch.randn(1, HEADS, QUERIES, KEYS, requires_grad=True)
    out = module(attn_mask_type="no_mask")(*tensors, core_attention_bias_type=kind, core_attention_bias=bias)
    want = torch.stack([plain(tensors, b, bias=bias[0] * factor)[0] for b in range(2)])
    assert_close(out, want)
    assert_close(*(torch.autograd.grad(result.sum(), bias)[0] for result in (out, want)))


@pytest.mark.parametrize("given", [None, torch.linspace(0.1, 0.6, HEADS)])
def test_alibi(given):
    tensors, slopes = inputs(), 2.0 ** -torch.tensor([2, 4, 6, 8, 1, 3]) if given is None else given
    out = module(attn_mask_type="no_mask")(*tensors, core_attention_bias_type="alibi", alibi_slopes=given)
    distance = (torch.arange(KEYS) - torch.arange(QUERIES)[:, None] - (KEYS - QUERIES)).abs()
    assert_close(out[1], plain(tensors, 1, bias=-slopes[:, None, None] * distance)[0])


@pytest.mark.parametrize("axis", [-3, -2])
def test_stacked_inputs_and_tensor_parallel_heads(axis):
    attend, (q, k, v) = DotProductAttention(8, DIM, tp_size=2, softmax_scale=0.7), torch.randn(3, 5, 2, 4, DIM)
    want = swath.torch.attention(q, k, v, layout="sbhd", causal=True, scale=0.7).flatten(2)
    assert torch.equal(attend(qkv_layer=torch.stack([q, k, v], axis), qkv_interleave_dim=axis), want)
    assert torch.equal(attend(q, kv_layer=torch.stack([k, v], axis), qkv_interleave_dim=axis), want)
    assert torch.equal(attend(q, k, v, bottom_right_diagonal=True), want)  # the lengths are equal


def test_dropout_draws_inside_the_tracker():
    @contextmanager
    def fork():
        with torch.random.fork_rng([]):
            torch.manual_seed(5)
            yield

    tensors, tracker = inputs(), SimpleNamespace(fork=fork)
    tracked, untracked = (
        module(attention_dropout=0.5, get_rng_state_tracker=lambda: tracker),
        module(attention_dropout=0.5),
    )
    assert torch.equal(tracked(*tensors), tracked(*tensors))
    assert not torch.equal(untracked(*tensors), untracked(*tensors))


@pytest.mark.parametrize(("setting", "deterministic"), [(None, True), ("0", True), ("1", False)])
def test_determinism_is_waived_only_on_request(monkeypatch, setting, deterministic):
    calls = []

    def native(tensors, options, *_):
        calls.append(Options(*options).deterministic)
        return tensors[0], None, None

    monkeypatch.setattr("os.environ", {} if setting is None else {"NVTE_ALLOW_NONDETERMINISTIC_ALGO": setting})
    monkeypatch.setattr("swath.torch._eager.forward", native)
    attend = module()
    attend(*inputs())
    with poisoned():  # PyTorch's deterministic mode
        attend(*inputs())
        flash.flash_attn_func(*inputs(), deterministic=False)
    assert calls == [deterministic, True, True]


@pytest.mark.parametrize("assign", [False, True])
def test_a_module_made_on_the_meta_device(assign):
    """What no checkpoint holds must not be lost with the weights."""
    whole, late = (
        swath.torch.MultiheadAttention(16, 2, softmax_type="off-by-one", device=device).eval()
        for device in ("cpu", "meta")
    )
    with poisoned():
        (late if assign else late.to_empty(device="cpu")).load_state_dict(whole.state_dict(), assign=assign)
    x, options = torch.randn(5, 1, 16), {"core_attention_bias_type": "alibi"}
    assert torch.equal(late(x, **options), whole(x, **options))


def test_forwarded_arguments_show_in_signatures():
    options = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    for function, ending in [
        (flash.flash_attn_qkvpacked_func, f"qkv {options}"),
        (flash.flash_attn_kvpacked_func, f"q kv {options}"),
        (flash.flash_attn_varlen_qkvpacked_func, f"qkv cu_seqlens max_seqlen {options}"),
        (flash.flash_attn_varlen_kvpacked_func, f"q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {options}"),
        (swath.torch.TransformerLayer.forward, "max_seqlen_q max_seqlen_kv fast_zero_fill pad_between_seqs"),
    ]:
        assert " ".join(inspect.signature(function).parameters).endswith(ending)


MASK = torch.zeros(2, 1, 1, KEYS, dtype=torch.bool)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"bottom_right_diagonal": True}, "bottom_right_diagonal is True and attn_mask_type is 'causal'"),
        ({"window_size": (2, 1)}, r"window is \(2, 1\) and causal is set"),
        ({"attn_mask_type": "sliding"}, "attn_mask_type is 'sliding'"),
        ({"attn_mask_type": "padding"}, "expected attention_mask or cu_seqlens_q"),
        ({"attn_mask_type": "no_mask", "attention_mask": MASK}, "attention_mask is given"),
        ({"attn_mask_type": "padding", "attention_mask": MASK}, r"expected \[2, 1, 1, 7\]"),
        ({"attn_mask_type": "arbitrary", "attention_mask": MASK.float()}, "attention_mask is torch.float32"),
        ({"core_attention_bias": MASK.float()}, "core_attention_bias_type is 'no_bias'"),
        ({"core_attention_bias_type": "post_scale_bias"}, "expected a core_attention_bias"),
        ({"alibi_slopes": torch.ones(HEADS)}, "alibi_slopes is given"),
        ({"qkv_format": "thd"}, r"query_layer has shape \[2, 7, 6, 8\]"),
        ({"qkv_layer": MASK}, "expected query_layer, key_layer and value_layer"),
        ({"score_mod": print}, "score_mod is set"),
        ({"window_size": 0}, "window is 0"),
        ({"attn_mask_type": ""}, "attn_mask_type is ''"),
        ({"attn_mask_type": ["causal"]}, "attn_mask_type is of type list"),
        ({"bottom_right_diagonal": "no"}, "bottom_right_diagonal is 'no'; expected one of"),
        ({"attn_mask_type": "padding", "cu_seqlens_q": [0, 3, 8]}, "cu_seqlens_q is of type list"),
        ({"attn_mask_type": "padding", "cu_seqlens_q": torch.ones(3)}, "cu_seqlens_q has type float32"),
        ({"attn_mask_type": "padding", "cu_seqlens_q": torch.tensor(3)}, r"cu_seqlens_q has shape \[\]"),
        ({"attn_mask_type": "padding", "cu_seqlens_q": torch.tensor([0, 3])}, r"expected \[3\], the .* sums"),
        ({"attn_mask_type": "padding", "cu_seqlens_q": torch.tensor([0, 3, 2])}, "give sequence 1 a length of -1"),
        ({"cu_seqlens_q": torch.ones(3), "window_size": [1, 0]}, "cu_seqlens_q has type float32"),
        ({"attn_mask_type": "padding", "attention_mask": (MASK,)}, "attention_mask is of type tuple"),
        ({"core_attention_bias_type": "pre_scale_bias", "core_attention_bias": 1.0}, "core_attention_bias is of type"),
        ({"inference_params": {}}, "inference_params is of type dict; expected InferenceParams"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        module()(*inputs(), **keywords)


def test_incomplete_context_parallelism_is_refused():
    with pytest.raises(ValueError, match="cp_comm_type is 'ring'"):
        module(cp_comm_type="ring")
    with pytest.raises(ValueError, match=r"expected pg_collection\.cp"):
        core_attention(1, context_parallel_size=2)


@pytest.mark.parametrize(
    ("layer_number", "pattern", "left"), [(1, 2, 2), (2, 2, -1), (2, [0, 1], 2), (1, [0, 1], -1), (2, None, 2)]
)
def test_megatron_dense_then_packed(layer_number, pattern, left):
    attend, tensors = core_attention(layer_number, window_attn_skip_freq=pattern), inputs(KEYS)
    options = {"window": (left, 0), "sinks": torch.nn.init.normal_(attend.softmax_offset)}
    call = {"attn_mask_type": AttnMaskType.causal, "attention_bias": None}

    first = [t[:1].transpose(0, 1) for t in tensors]
    out = attend(*first, torch.ones(1, 1, KEYS, KEYS).triu(1).bool(), packed_seq_params=None, **call)
    want, dense_maxima = plain(tensors, 0, **options)
    assert_close(out[:, 0], want)

    lengths, slots = torch.tensor([0, 3, 7], dtype=torch.int32), torch.tensor([0, 5, 10], dtype=torch.int32)
    packing = SimpleNamespace(qkv_format="thd", max_seqlen_q=5, max_seqlen_kv=5, cp_group=None, local_cp_size=None)
    vars(packing).update(
        cu_seqlens_q=lengths, cu_seqlens_kv=lengths, cu_seqlens_q_padded=slots, cu_seqlens_kv_padded=slots
    )
    out = attend(*(t[1] for t in tensors), None, packed_seq_params=packing, **call)
    want, maxima = zip(*(plain(tensors, 1, rows, rows, **options) for rows in (slice(3), slice(5, 9))), strict=True)
    assert_close(out[[0, 1, 2, 5, 6, 7, 8]], torch.cat(want))
    assert not out[[3, 4, 9]].any()
    assert_close(attend.current_max_attn_logits, torch.stack([dense_maxima, *maxima]).amax(0))
