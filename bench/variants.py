"""Times Swath on variants of the workloads, each beside the workload that it comes from.

offgrid: lengths and window ends off multiples of 64, other head ratios, float16 and other layouts
fill: a batch of one with few heads, and one long document among hundreds of short ones
key_range: a window and a packed batch, each written as ranges of keys
mask: a window and causal attention, each written as a boolean mask
sinks: with sinks and their gradient, against without
pages: decoding from pages of 16 tokens
"""

from __future__ import annotations

import argparse
from dataclasses import replace

import numpy as np
from contenders import Step, ours
from inputs import make_inputs, reference
from timing import compile_ahead, median_us, verify
from workloads import WORKLOADS, Workload, documents

TILE = 64
LEGEND = f"""fwd, bwd: microseconds. The other columns are per visible pair, as multiples of the first row of the block:
time: of the step; tiles: of {TILE} x {TILE} that the band touches; floor: the hardware's; excess: time over tiles"""
NAMED = {w.name: w for w in WORKLOADS}


def off_grid(w: Workload) -> list[Workload]:
    def ratio(group: int) -> Workload:
        kv_heads = round(w.heads / group)
        return replace(w, name=f"heads {group}:1", heads=group * kv_heads, kv_heads=kv_heads)

    shifted = replace(
        w,
        name="odd lengths",
        lengths=tuple(n + 1 if w.packed else n - 37 for n in w.lengths),
        queries=w.queries and w.queries - 21,
        window=tuple(end + step if end > 0 else end for end, step in zip(w.window, (-13, 7), strict=True)),
    )
    layouts = [] if w.packed else [replace(w, name=layout, layout=layout) for layout in ("sbhd", "bhsd")]
    return [w, shifted, ratio(7), ratio(3), replace(w, name="float16", dtype="fp16"), *layouts]


def alone(w: Workload, length: int, heads: int, kv_heads: int) -> list[Workload]:
    return [w, replace(w, name=f"1 x {length}, {heads} heads", lengths=(length,), heads=heads, kv_heads=kv_heads)]


def with_long_document(w: Workload) -> list[Workload]:
    short = documents(32768, 60, 512, 4)
    return [w, replace(w, name=f"16000 among {len(short)}", lengths=(*short[:200], 16000, *short[200:]))]


def changed(w: Workload, name: str, **changes: object) -> list[Workload]:
    return [w, replace(w, name=name, **changes)]


BLOCKS = {
    "offgrid": [off_grid(w) for w in WORKLOADS if w.group in ("window", "packed")],
    "fill": [
        alone(NAMED["llama3"], 16384, 4, 1),
        alone(NAMED["mistral"], 32768, 4, 1),
        alone(NAMED["modernbert"], 65536, 2, 2),
        *(with_long_document(NAMED[name]) for name in ("sft", "packed-window")),
    ],
    "key_range": [
        changed(NAMED[name], "as key_range", as_key_range=True)
        for name in ("longformer", "lookahead", "sft", "embeddings")
    ],
    "mask": [changed(NAMED[name], "as mask", as_mask=True) for name in ("longformer", "llama3")],
    "sinks": [changed(replace(NAMED["gpt-oss"], sinks=False), "with sinks", sinks=True)],
    "pages": [changed(w, "pages of 16", page_size=16) for w in WORKLOADS if w.group == "decode"],
}


def tiles(w: Workload) -> int:
    count = 0
    for first, end in w.key_ranges():
        top = np.arange(0, len(first), TILE)
        bottom = np.minimum(top + TILE, len(first)) - 1
        count += int(((end[bottom] - 1) // TILE - first[top] // TILE + 1).sum())
    return count * w.heads


def checked_steps(w: Workload) -> dict[str, Step]:
    x = make_inputs(w)
    out, *grads = reference(w, x)
    forward, backward = ours(w, x)
    steps = {"fwd": forward} | ({"bwd": backward(True)} if w.train else {})
    for name, step in steps.items():
        verify(w, step, [out] if name == "fwd" else grads, repeatable=True)
    return steps


def compare(block: list[Workload], rounds: int) -> None:
    steps = {}
    for w in block:
        try:
            steps |= {f"{w.name} {name}": step for name, step in checked_steps(w).items()}
        except (ArithmeticError, NotImplementedError) as error:
            print(f"{block[0].name}, {w.name}: {error}")
    us = median_us(steps, rounds)

    def per_pair(w: Workload) -> np.ndarray:
        time = us.get(f"{w.name} fwd", np.nan) + us.get(f"{w.name} bwd", 0)
        floor = w.floor_us(False) + w.train * w.floor_us(True)
        return np.array([time, tiles(w), floor]) / (w.visible()[0] * w.heads)

    for w in block:
        relative = per_pair(w) / per_pair(block[0])
        times = "".join(f"{us.get(f'{w.name} {name}', np.nan):8.0f}" for name in ("fwd", "bwd"))
        ratios = "" if w is block[0] else "".join(f"{r:8.2f}" for r in (*relative, relative[0] / relative[1]))
        print(f"{'  ' * (w is not block[0]) + w.name:22}{times}{ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=LEGEND, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", help="kinds of variant, then perhaps workloads; all when left out")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if unknown := {*args.only} - {*BLOCKS, *NAMED}:
        parser.error(f"unknown: {' '.join(sorted(unknown))}")
    kinds, names = ([name for name in known if name in args.only] or known for known in (BLOCKS, NAMED))
    blocks = [block for kind in kinds for block in BLOCKS[kind] if block[0].name in names]
    compile_ahead([w for block in blocks for w in block])
    print(f"{'':22}" + "".join(f"{column:>8}" for column in ("fwd", "bwd", "time", "tiles", "floor", "excess")))
    for block in blocks:
        compare(block, args.rounds)


if __name__ == "__main__":
    main()
