"""The cudnn back end: what it refuses, on any GPU, and its results, on the one that is here or in the simulator."""

import os
import subprocess
from dataclasses import replace

import pytest
import torch

import swath
import swath.torch
from harness import simulator
from harness.backends import CAPABILITY, device_of, marks_of
from harness.case import Case
from harness.compare import assert_values, report
from harness.inputs import FORMATS, arguments, make_inputs, sequence_indices, true_values
from harness.run import accuracy_faults, check, run
from harness.table import CASES
from swath._cli.problem import GPUS, Problem

PLAIN = Problem(backend="cudnn", nondeterministic=True)
OPTIONS = {"backend": "cudnn", "deterministic": False}
DEVICE = device_of("cudnn")
STAND_IN = os.environ.get("SWATH_SIMULATED_CUDNN") == "1"


@pytest.mark.parametrize(
    ("device", "changes", "first"),
    [
        ("sm_80", {}, 90000),
        ("sm_89", {"window": (127, 0)}, 90200),
        ("sm_90", {"window": (64, 64)}, 90600),
        ("sm_90", {"causal": True, "keys": 4096}, 90600),
        ("sm_100", {}, 90700),
        ("sm_90", {"window": (64, -1)}, 91002),
        ("sm_90", {"packed": True}, 91002),
        ("sm_90", {"keys": 200}, 91002),
        ("sm_80", {"bias": True, "dropout_p": 0.1, "causal": True, "keys": 4096}, 91002),
        ("sm_80", {"page_size": 16, "nondeterministic": False}, 91002),
        ("sm_100", {"dim": 192, "v_dim": 128}, 91100),
        ("sm_90", {"sinks": True}, 91300),
        ("sm_100", {"fp8": True, "page_size": 16}, 91300),
        ("sm_100", {"nondeterministic": False}, 91800),
        ("sm_100", {"fp8": True, "window": (64, 64), "keys": 4096, "nondeterministic": False}, 91900),
    ],
)
def test_first_version(device, changes, first):
    problem = replace(PLAIN, **changes)
    assert problem.explain(device, cudnn_version=first).backend == "cudnn"
    assert "cuDNN 9." in problem.explain(device, cudnn_version=first - 1).refusals["cudnn"]


@pytest.mark.parametrize(
    ("device", "changes", "reason"),
    [
        ("sm_80", {"dtype": "float32"}, "float32"),
        ("sm_80", {"dim": 59}, "multiple of 8"),
        ("sm_80", {"dim": 256}, "head size"),
        ("sm_80", {"packed": True}, "linear memory"),
        ("sm_90", {"mask": True, "softcap": 5.0}, "mask, softcap"),
        ("sm_90", {"bias": True, "padded": True}, "bias with padded"),
        ("sm_90", {"dropout_p": 0.1, "packed": True, "causal": True}, "top_left"),
        ("sm_90", {"queries": 1, "keys": 512, "kv_heads": 2, "window": (64, 0)}, "one query with grouped heads"),
        ("sm_90", {"fp8": True}, "no 16-bit results"),
        ("sm_100", {"dropout_p": 0.1}, "linear memory"),
        ("sm_100", {"bias": True, "nondeterministic": False}, "deterministic=False"),
    ],
)
def test_refusals(device, changes, reason):
    assert reason in replace(PLAIN, **changes).explain(device).refusals["cudnn"]


@pytest.mark.parametrize("device", GPUS)
def test_determinism_is_never_dropped_and_cudnn_is_never_the_default(device):
    assert (Problem(backend="cudnn").explain(device).backend is not None) == (device == "sm_100")
    assert Problem(nondeterministic=True).explain(device).refusals["cudnn"].endswith("is preferred")


def test_cudnn_builds_what_the_table_accepts():
    result = subprocess.run(
        [simulator.BUILD / "tests/cudnn_offline/cudnn_graphs"], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("sm", "selected"), [(90, "not fp8"), (100, "fp8")])
def test_promises_are_kept_round_a_stand_in(sm, selected):
    simulator.run_tests("-m", "gpu", "-k", selected, __file__, cudnn=1, sm=sm)


def on_gpu(capability):
    """What cuDNN takes depends on the GPU, so each test is written for one."""

    def mark(test):
        present = capability == CAPABILITY and simulator.SIMULATED == STAND_IN
        for each in [*marks_of("cudnn"), pytest.mark.skipif(not present, reason=f"needs capability {capability}")]:
            test = each(test)
        return test

    return mark


on_hopper, on_blackwell = on_gpu((9, 0)), on_gpu((10, 0))


def check_poisoned(case):
    """`poisoned` would make the call deterministic, so NaN is left where the allocator will look next."""
    [torch.full((1 << 18,), torch.nan, device=DEVICE) for _ in range(8)]
    check(replace(case, deterministic=False), "cudnn")


def is_taken(case):
    """On an H100, with deterministic=False."""
    sizes, ragged = (case.dim, case.out_dim), case.batching != "dense"
    left, right = (-1 if end is None else end for end in case.window or (-1, -1))
    shift = case.keys[0] - case.q[0]
    shifted = (
        (case.causal or right >= 0) and case.diagonal == "bottom_right" and (ragged or shift < 0 or 0 <= left < shift)
    )
    whole_bias = all(axis in case.bias or n == 1 for axis, n in (("b", len(case.q)), ("h", case.heads[0]), ("q", 0)))
    return not any(
        [
            case.mask or case.key_range or case.alibi or case.softcap or case.batch_invariant or case.lse_gradient,
            case.dtype == "float32" or (case.scale is not None and case.scale <= 0),
            (max(sizes) > (256 if case.dim == case.out_dim else 128) and sizes != (192, 128)),
            any(size % (16 if case.packed else 8) for size in sizes),
            0 in (case.rows(case.q), case.rows(case.keys)) or case.rows(case.q) == case.rows(case.keys) == 1,
            case.bias and (ragged or case.bias_float32 or not case.bias.endswith("k") or not whole_bias),
            shifted and (case.bias or case.dropout_p),
            case.sinks and case.max_logit,
        ]
    )


@on_hopper
@pytest.mark.parametrize(
    "case",
    [case for case in CASES if not (case.dropout_p or case.fp8 or (case.large and simulator.SIMULATED))],
    ids=str,
)
def test_table(case):
    """cuDNN draws its own dropout masks, which the table's reference cannot know."""
    if is_taken(case):
        check_poisoned(case)
    else:
        with pytest.raises(swath.UnsupportedError):
            check_poisoned(case)


@on_hopper
@pytest.mark.parametrize(
    "case",
    [
        Case((130,), heads=(1, 1), dim=40, view="unaligned"),
        Case((90, 90), (20, 20), causal=True, sinks=True),
        Case((90,), (20,), window=(9, 3), diagonal="top_left", max_logit=True),
        Case((70, 0, 9, 33), (20, 5, 0, 80), heads=(4, 2), batching="padded", causal=True, layout="bhsd"),
        Case((70, 1, 33), heads=(9, 3), batching="padded", window=(7, 7), max_seqlen=True, max_logit=True),
        Case((70, 0, 9, 33), (20, 5, 0, 80), heads=(4, 2), batching="packed", causal=True, max_logit=True),
        Case((70, 0, 9, 33), (20, 5, 0, 80), batching="gaps", window=(9, 3), sinks=True, index_dtype="int64"),
        Case((40, 33), dim=32, v_dim=64, batching="packed", view="strided", max_seqlen=True),
        Case((40, 33), batching="packed", view="sliced", sinks=True),
        Case((2, 0, 1) * 180, heads=(1, 1), dim=16, batching="packed", max_seqlen=True),
        Case((50, 50), (128, 128), bias="bhqk", bias_holes=True, max_logit=True),
        Case((50,), (77,), dtype="float16", bias="hqk", bias_holes=True, window=(40, 0)),
        Case((1, 1), (90, 90), heads=(4, 2), causal=True),
        Case((1, 1, 1), (90, 0, 17), heads=(4, 2), batching="padded", page_size=16),
        Case((1, 30, 3), (70, 30, 2), batching="packed", page_size=5, causal=True, sinks=True),
    ],
    ids=str,
)
def test_options(case):
    check_poisoned(case)


@on_hopper
@pytest.mark.parametrize("lowest", [-torch.inf, torch.finfo(torch.bfloat16).min])
def test_a_row_that_its_bias_hides_is_empty(lowest):
    x = make_inputs(Case((40,), (128,), bias="hqk", deterministic=False), DEVICE)
    x.bias[0, 7] = x.bias[1, 9, 1:] = lowest
    got = run(x, "cudnn")
    x.bias[x.bias == lowest] = -torch.inf
    report(accuracy_faults(x, got))


def step(given, d_out):
    leaves = {name: given[name].detach().requires_grad_() for name in "qkv"}
    out = swath.torch.attention(**given | leaves | OPTIONS)
    grads = torch.autograd.grad(out, list(leaves.values()), d_out)
    return dict(zip(("out", "d_q", "d_k", "d_v"), (out.detach(), *grads), strict=True))


@on_hopper
@pytest.mark.parametrize("axes", ["b11k", "1hqk", "b1qk", "qk", "bh1k", "k"])
def test_a_bias_may_broadcast_only_in_the_forward_pass(axes):
    x = make_inputs(Case((40, 40), (70, 70), bias=axes, deterministic=False), DEVICE)
    for bias in (x.bias, x.bias.expand(2, 2, 40, 70)):
        given = arguments(x) | {"bias": bias}
        report(accuracy_faults(x, {"out": swath.torch.attention(**given, backend="cudnn")}))
        with pytest.raises(swath.UnsupportedError, match="backward pass with a bias that broadcasts"):
            step(given, x.d_out)


@on_hopper
def test_a_whole_bias_may_be_constant():
    x = make_inputs(Case((40, 40), (70, 70), bias="bhqk"), DEVICE)
    report(accuracy_faults(x, step(arguments(x), x.d_out)))


@on_hopper
@pytest.mark.parametrize(("queries", "keys"), [(40, 70), (1, 128)])
def test_very_low_logits_have_finite_gradients(queries, keys):
    x = make_inputs(Case((queries,), (keys,)), DEVICE)
    x.q[..., 0], x.k[..., 0] = 32, -32
    assert all(result.isfinite().all() for result in step(arguments(x), x.d_out).values())


@on_hopper
def test_the_tail_of_a_packed_buffer_is_harmless():
    """It is the only padding that cuDNN sees uncopied."""
    x = make_inputs(Case((70, 33), batching="packed"), DEVICE)

    def with_tail(tensor):
        return torch.cat([tensor, torch.full_like(tensor[:25], torch.nan)])

    got = step(arguments(x) | {name: with_tail(getattr(x, name)) for name in "qkv"}, with_tail(x.d_out))
    report(accuracy_faults(x, {name: result[:103] for name, result in got.items()}))
    assert not any(result[103:].any() for result in got.values())


@on_hopper
@pytest.mark.parametrize(
    ("batching", "name", "position", "value", "spoiled"),
    [
        ("padded", "seqlens_q", 1, -1, [1]),
        ("padded", "seqlens_kv", 1, 2**32 + 50, [1]),
        ("gaps", "seqlens_kv", 1, 54, [1]),
        ("packed", "cu_seqlens_q", 0, -5, [0]),
        ("packed", "cu_seqlens_kv", 3, 2**40, [2]),
        ("packed", "cu_seqlens_kv", 2, 0, [1, 2]),
    ],
)
def test_wrong_lengths_spoil_their_own_sequences(batching, name, position, value, spoiled):
    case = Case((30, 50, 20), batching=batching, index_dtype="int64")
    x = make_inputs(case, DEVICE)
    given = arguments(x)
    right = step(given, x.d_out)
    given[name][position] = value
    got = step(given, x.d_out)
    for sequence, rows in enumerate(sequence_indices(case, case.q)):
        if sequence in spoiled:
            assert got["out"][rows].isnan().all()
        else:
            torch.testing.assert_close(*({key: t[rows] for key, t in results.items()} for results in (got, right)))


@on_hopper
@pytest.mark.parametrize("page", [-1, 6, 2**40])
def test_a_wrong_page_spoils_its_own_sequence(page):
    given = arguments(make_inputs(Case((1, 1), (40, 20), batching="padded", page_size=16, index_dtype="int64"), DEVICE))
    right = swath.torch.attention(**given, backend="cudnn")
    given["page_table"][0, 1] = given["page_table"][1, 2] = page  # the second is not in use
    got = swath.torch.attention(**given, backend="cudnn")
    assert got[0].isnan().all()
    assert torch.equal(got[1], right[1])


@on_hopper
@pytest.mark.parametrize("packed", [False, True])
def test_dropout_follows_the_seed_and_both_passes_draw_one_mask(packed):
    identity = torch.eye(64, dtype=torch.bfloat16, device=DEVICE)[None, :, None].repeat(2, 1, 4, 1)
    given = {"dropout_p": 0.5}
    if packed:
        identity, starts = identity.flatten(0, 1), torch.tensor([0, 64, 128], device=DEVICE)
        given |= {"cu_seqlens_q": starts, "cu_seqlens_kv": starts}
    given |= {"q": 0 * identity, "k": identity, "v": identity}

    def draw(seed):
        torch.manual_seed(seed)
        return {name: result.view(2, 64, 4, 64) for name, result in step(given, identity).items()}

    got = draw(1)
    kept = got["out"] != 0
    assert_values(got["out"], kept / 32)
    assert_values(got["d_v"], got["out"].transpose(1, 3))
    assert abs(float(kept.float().mean()) - 0.5) < 0.01
    assert torch.equal(draw(1)["out"], got["out"])
    assert not torch.equal(draw(2)["out"], got["out"])


@on_blackwell
@pytest.mark.parametrize(
    ("case", "scale"),
    [
        (Case((64,), (192,), heads=(4, 2), window=(40, 9), max_logit=True), 2**-6),
        (Case((64,), (192,), window=(40, 9), diagonal="top_left", view="unaligned"), 1.0),
        (Case((70, 0, 33), (50, 5, 90), batching="padded", sinks=True, deterministic=False), 2**-4),
        (Case((1, 30), (70, 30), batching="packed", page_size=16, causal=True), 2**-6),
    ],
    ids=str,
)
def test_fp8(case, scale):
    """The gradients of the scores fit E5M2 whether or not the stored values fill their range."""
    x = true_values(make_inputs(replace(case, fp8="e5m2"), DEVICE))
    for name in ("q", "k", "v", "d_out"):
        x.scales[name] = torch.tensor(scale, device=DEVICE).expand(len(case.q), getattr(x, name).shape[-2])
        setattr(x, name, (getattr(x, name) / scale).to(FORMATS["e5m2" if name == "d_out" else "e4m3"]))
    report(accuracy_faults(x, run(x, "cudnn"), backend="cudnn"))


@on_blackwell
def test_fp8_needs_one_scale_for_each_tensor():
    with pytest.raises(swath.UnsupportedError, match="scale for each sequence or head"):
        check(Case((64,), fp8="e5m2"), "cudnn")


@on_hopper
def test_what_only_a_pass_shows_is_refused_by_name():
    q = torch.randn(2, 128, 2, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    bias = q.new_zeros(128, 128, requires_grad=True)
    with pytest.raises(swath.UnsupportedError, match="max_logit or row_max with sinks"):
        swath.torch.attention(q, q, q, sinks=torch.zeros(2, device=DEVICE), return_max_logit=True, **OPTIONS)
    with pytest.raises(swath.UnsupportedError, match="not contiguous"):
        swath.torch.attention(q, q, q, bias=bias.T, **OPTIONS)
    with pytest.raises(swath.UnsupportedError, match="gradient through lse"):
        swath.torch.attention(q, q, q, return_lse=True, **OPTIONS)[1].sum().backward()
    with pytest.raises(swath.UnsupportedError, match="backward pass with a bias that broadcasts"):
        swath.torch.attention(q, q, q, bias=bias, **OPTIONS).sum().backward()
