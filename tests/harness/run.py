"""Runs a case through `swath.torch.attention` and holds the results to the reference."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

import swath.torch
from harness.backends import device_of
from harness.compare import accuracy_fault, bits_fault, fp8_fault, report
from harness.inputs import arguments, as_view, in_layout, make_inputs, true_values
from harness.reference import reference

DROPOUT_SEED = 1234
# Results from FP8 inputs that are held to more than FP8's bounds: to those of this type, or else of their own.
FP8_PRECISION = {
    "cpu": (None, ("out", "lse", "max_logit", "d_q", "d_k", "d_v", "d_bias", "d_sinks")),
    "portable": ("bfloat16", ("out", "lse", "max_logit", "d_v")),
}


@contextmanager
def poisoned():
    """In this mode PyTorch fills each new tensor with NaN, so a result or workspace left unwritten shows."""
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")


def through_autograd(x, given, d_out):
    case = x.case
    wanted = [name for name in ("q", "k", "v", "bias", "sinks") if name in given and case.has_backward]
    given |= {name: given[name].detach().requires_grad_() for name in wanted}
    results = dict(zip(("out", "lse", "max_logit"), swath.torch.attention(**given, return_lse=True), strict=False))
    if wanted:
        seeds = {results["out"]: d_out} | ({results["lse"]: x.d_lse} if case.lse_gradient else {})
        grads = torch.autograd.grad(list(seeds), [given[name] for name in wanted], list(seeds.values()))
        results |= {f"d_{name}": grad for name, grad in zip(wanted, grads, strict=True)}
    return results


def through_fp8_entry(x, given, d_out):
    call = swath.torch.fp8.forward(**given, result_dtype=getattr(torch, x.case.dtype))
    results = {"out": call.out, "lse": call.lse, "max_logit": call.max_logit}
    if x.case.has_backward:
        results |= swath.torch.fp8.backward(call, d_out, x.scales["d_out"], x.d_lse)._asdict()
    return {name: tensor for name, tensor in results.items() if tensor is not None}


def runner(x, backend, move=lambda tensor: tensor, **options):
    """A function that gives the results by name, with axes as in `Inputs`. `move` takes a tensor to the back end."""

    def moved(values):
        return {name: move(value) if isinstance(value, torch.Tensor) else value for name, value in values.items()}

    case = x.case
    given = moved(arguments(x)) | {"return_max_logit": case.max_logit, "backend": backend} | options
    d_out = move(as_view(in_layout(case, x.d_out), case.view))
    x = replace(x, scales=moved(x.scales), **moved({"d_lse": x.d_lse}))

    def results():
        torch.manual_seed(DROPOUT_SEED)
        found = (through_fp8_entry if case.fp8 else through_autograd)(x, given, d_out)
        laid_out = ("out", "d_q", "d_k", "d_v")
        return {name: (in_layout(case, t) if name in laid_out else t).detach() for name, t in found.items()}

    return results


def run(x, backend, **options):
    return runner(x, backend, **options)()


def dropout_mask(backend, shape, rate, seed=DROPOUT_SEED):
    """What dropout keeps, [batch, head, query, key], read off 64 keys at a time with flat scores and one-hot values."""
    batch, heads, queries, keys = shape
    like = {"dtype": torch.bfloat16, "device": device_of(backend)}
    q, k = (torch.zeros(batch, rows, heads, 64, **like) for rows in (queries, keys))
    pieces = []
    for first in range(0, keys, 64):
        v = torch.zeros_like(k)
        v[:, first : first + 64] = torch.eye(64, **like)[: keys - first, None]
        torch.manual_seed(seed)
        pieces.append(swath.torch.attention(q, k, v, dropout_p=rate, backend=backend) != 0)
    return torch.cat(pieces, -1)[..., :keys].transpose(1, 2)


def accuracy_faults(x, got, kept=None, backend="cpu"):
    x = true_values(x)
    exact, zeros = reference(x, torch.float64, kept)
    dtype, names = FP8_PRECISION.get(backend, (None, ())) if x.case.fp8 else (None, got)
    plain = reference(x, getattr(torch, dtype or x.case.dtype), kept)[0] if names else None
    return [
        accuracy_fault(name, got[name], exact[name], plain[name], zeros.get(name))
        if name in names
        else fp8_fault(name, got[name], exact[name], zeros.get(name))
        for name in got
    ]


def check(case, backend):
    """The case is right, leaves nothing unwritten and, unless it waives that, gives the same bits twice."""
    x = make_inputs(case, device_of(backend))
    with poisoned() if case.deterministic else nullcontext():  # that mode would overrule deterministic=False
        got = run(x, backend)
    shape = (len(case.q), case.heads[0], max(case.q), max(case.keys))
    kept = dropout_mask(backend, shape, case.dropout_p) if case.dropout_p else None
    faults = accuracy_faults(x, got, kept, backend)
    if case.deterministic and not any(faults):
        faults = [bits_fault(name, again, got[name]) for name, again in run(x, backend).items()]
    if case.large:
        torch.cuda.empty_cache()  # other test processes share the GPU
    report(faults)
