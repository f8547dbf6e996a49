"""A training step through JAX beside the same step through PyTorch. The times are the GPU's."""

from __future__ import annotations

import argparse
import os
import statistics
from collections.abc import Callable
from typing import Any

import jax
import torch
from contenders import longest
from inputs import make_inputs
from interfaces import jax_step
from timing import busy_us
from workloads import WORKLOADS, Workload

import swath.torch

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU


def steps(w: Workload, device: str) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Both give out and three gradients, from the same values."""
    x = make_inputs(w, device)
    leaves = [t.detach().requires_grad_() for t in (x.q, x.k, x.v)]

    def through_torch() -> Any:
        out = swath.torch.attention(
            *leaves, window=w.window, cu_seqlens_q=x.cu_seqlens, cu_seqlens_kv=x.cu_seqlens, **longest(w)
        )
        return out, *torch.autograd.grad(out, leaves, x.d_out)

    return through_torch, jax_step(w, x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["window", "packed"], help="groups or workloads")
    parser.add_argument("--calls", type=int, default=4, help="in each round")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{'microseconds on ' + device:28}{'PyTorch':>12}{'JAX':>12}{'ratio':>8}")
    for w in WORKLOADS:
        if w.train and {w.group, w.name} & set(args.names):
            pair = steps(w, device)
            times: dict[Any, list[float]] = {step: [] for step in pair}
            for step in (*pair, *reversed(pair)) * 4:  # so that neither always finds the GPU the warmer
                times[step].append(busy_us(step, device, args.calls, jax.block_until_ready))
            in_torch, in_jax = (statistics.median(each[1:]) for each in times.values())
            print(f"{w.name:28}{in_torch:12.0f}{in_jax:12.0f}{in_jax / in_torch:8.3f}", flush=True)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
