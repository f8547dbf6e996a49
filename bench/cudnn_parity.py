"""Checks and times Swath's cudnn back end beside direct calls to cuDNN. It fails if a step is over 3% slower."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace

from contenders import CONTENDERS, Prepared, longest, through_autograd
from inputs import Inputs
from run import measure
from torch import Tensor
from workloads import WORKLOADS, Workload

import swath.torch

MOST_RATIO = 1.03


def through_swath(w: Workload, x: Inputs) -> Prepared:
    """States the problem as the direct calls do: with the longest length, and without the maximum."""
    options = {"window": w.window, "dropout_p": w.dropout, "backend": "cudnn", "deterministic": False}
    if w.packed:
        options |= {"cu_seqlens_q": x.cu_seqlens, "cu_seqlens_kv": x.cu_seqlens, "diagonal": "top_left"}
        options |= longest(w)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None, _: bool) -> Tensor:
        return swath.torch.attention(q, k, v, bias=bias, sinks=sinks, **options)

    return through_autograd(w, x, attend)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="workloads or groups; all that the back end takes when left out")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    CONTENDERS["swath"] = through_swath
    failed = False
    for w in WORKLOADS:
        if w.alibi or w.dtype == "fp8" or (args.only and not {w.name, w.group} & {*args.only}):
            continue
        # The back end has no backward pass with a bias that broadcasts.
        rows = measure(replace(w, train=w.train and not w.bias), ["swath", "cudnn"], args.rounds, ["fwd", "bwd"])
        if reasons := [f"{row['pass']} {name}: {why}" for row in rows for name, why in row["absent"].items()]:
            failed |= not rows[0]["absent"].get("swath", "").startswith("UnsupportedError")  # as with 2^31 elements
            print(f"{w.name:17}", *reasons, flush=True)
            continue
        ours, theirs = (sum(row["us"][name] for row in rows) for name in ("swath", "cudnn"))
        failed |= ours > MOST_RATIO * theirs
        passes = (f"{row['pass']} {row['us']['swath']:.0f}/{row['us']['cudnn']:.0f} us" for row in rows)
        print(f"{w.name:17} {ours / theirs:.3f}", *passes, flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
