"""The support matrix, which is the selection function's own answer for a list of problems."""

from dataclasses import replace

from swath._cli.problem import GPUS, Problem

BASE = Problem(causal=True)
ROWS = {
    "bfloat16": BASE,
    "float16": replace(BASE, dtype="float16"),
    "float32": replace(BASE, dtype="float32"),
    "head size 59": replace(BASE, dim=59),
    "head size 64": replace(BASE, dim=64),
    "head sizes 192 and 128": replace(BASE, dim=192, v_dim=128),
    "head size 256": replace(BASE, dim=256),
    "head size 512": replace(BASE, dim=512),
    "grouped heads": replace(BASE, kv_heads=2),
    "window": replace(BASE, causal=False, window=(256, 64)),
    "more keys than queries": replace(BASE, keys=8192),
    "padded batch": replace(BASE, padded=True),
    "packed batch": replace(BASE, packed=True),
    "`bias`": replace(BASE, bias=True),
    "`mask`": replace(BASE, mask=True),
    "`key_range`": replace(BASE, key_range=True),
    "`alibi_slopes`": replace(BASE, alibi=True),
    "`softcap`": replace(BASE, softcap=30.0),
    "`sinks`": replace(BASE, sinks=True),
    "`dropout_p`": replace(BASE, dropout_p=0.1),
    "`page_table`": replace(BASE, queries=1, keys=8192, page_size=16),
    "`batch_invariant`": replace(BASE, batch_invariant=True),
    "`fp8`": replace(BASE, fp8=True),
    "`fp8`, window, more keys than queries": replace(BASE, fp8=True, causal=False, window=(256, 64), keys=8192),
    "`fp8`, packed batch": replace(BASE, fp8=True, packed=True),
    "`fp8`, `page_table`": replace(BASE, fp8=True, queries=1, keys=8192, page_size=16),
}

INTRODUCTION = """\
# Support matrix

The back end that Swath chooses, then `cudnn` where it can be asked for by name; cudnn† also needs
`deterministic=False`. Each row changes a causal bfloat16 problem with 2,048 tokens and 8 heads of 128. A name in
**bold** has passed tests of that kind on that hardware. The others have only been compiled for it, or simulated.

In FP8, `cudnn` takes only tensors with one scale each, and not the recipes.

This page is the output of `swath support`, and a test fails when it is stale. For any other problem, use
`swath explain`.
"""


def has_run(backend: str | None, device: str) -> bool:
    """Whether the back end has passed its tests on real hardware of this kind."""
    return backend is not None and device in ("cpu", "sm_90")


def cell(problem: Problem, device: str) -> str:
    def marked(backend: str | None) -> str:
        return f"**{backend}**" if has_run(backend, device) else backend or "none"

    text = marked(problem.explain(device).backend)
    for nondeterministic, note in ((False, ""), (True, "†")):
        if replace(problem, backend="cudnn", nondeterministic=nondeterministic).explain(device).backend:
            return f"{text}, {marked('cudnn')}{note}"
    return text


def page() -> str:
    devices = [*GPUS, "cpu"]
    table = [["Problem", *devices], ["---"] * (len(devices) + 1)]
    table += [[title, *(cell(problem, device) for device in devices)] for title, problem in ROWS.items()]
    return INTRODUCTION + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in table)
