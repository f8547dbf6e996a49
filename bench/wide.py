"""A training step on 60 shapes that nothing was tuned for, through each interface, beside cuDNN and FlashAttention-2.

Most of the time goes on compiling, so several processes each prepare a shape, and then take turns to time theirs.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import os
import random
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import interfaces
import jax
import torch
from contenders import CONTENDERS, Step, ours
from inputs import make_inputs
from timing import busy_us, median_us
from torch import Tensor
from workloads import CAUSAL, Workload

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch and the other processes share the GPU

OURS = {"torch": ours, "module": interfaces.module, "c": interfaces.from_c}
PEERS = {name: CONTENDERS[name] for name in ("cudnn", "fa2")}
TARGET = 0.95
MOST_ELEMENTS, MOST_FLOPS = 1 << 26, 2e12  # of q, and of a forward pass
# What the first shapes are held to, so that each range is reached at both ends.
ENDS = [
    {"length": 17},
    {"length": 200_000},
    {"batch": 1},
    {"batch": 512},
    {"keys": 1},
    {"keys": 8192, "length": 30_011},
]
ENDS += [{"dim": 32}, {"dim": 256}]


def draw(rng: random.Random, name: str, **given: int) -> Workload:
    def spread(what: str, least: int, most: int) -> int:
        return given.get(what) or round(math.exp(rng.uniform(math.log(least), math.log(most))))

    while True:
        length, batch, keys = spread("length", 17, 200_000), spread("batch", 1, 512), spread("keys", 1, 8192)
        kv_heads, group = rng.choice([1, 2, 3, 5, 7, 11]), rng.choice([1, 1, 3, 5, 7])
        dim = spread("dim", 32, 256) // 8 * 8  # the peers take multiples of 8
        ahead = rng.randrange(keys)
        windows = [(keys - 1, 0), (keys - 1, 0), (keys - 1 - ahead, ahead)]
        window = rng.choice(windows if "keys" in given else [*windows, CAUSAL, (-1, -1)])
        packed = batch > 1 and rng.random() < 0.25
        lengths = (length, *(rng.randint(17, length) if packed else length for _ in range(batch - 1)))
        w = Workload(name, "wide", lengths, kv_heads * group, kv_heads, dim, window, packed=packed)
        fits = sum(lengths) * w.heads * dim <= MOST_ELEMENTS and w.flops(backward=False) <= MOST_FLOPS
        if fits and (window[0] < 0 or keys < length):
            return w


def shapes() -> list[Workload]:
    rng = random.Random(0)
    return [draw(rng, str(index), **(ENDS[index] if index < len(ENDS) else {})) for index in range(60)]


def expect_agreement(got: Sequence[Tensor], want: Sequence[Tensor]) -> None:
    """A window of one key has no dQ or dK, so their errors are measured against dV."""
    for name, a, b in zip(("out", "d_q", "d_k", "d_v"), got, want, strict=True):
        error = (a.float() - b.float()).norm() / max(b.float().norm(), want[3].float().norm() / 4)
        if not error < 0.02:
            raise ArithmeticError(f"{name} differs from swath.torch's by {error:.3f}")


class Trial:
    """One shape, compiled by every contender that takes it and gives the results that `swath.torch` gives."""

    def __init__(self, w: Workload, device: str) -> None:
        self.w, self.device = w, device
        self.passes: dict[str, tuple[Step, Step]] = {}
        self.absent: dict[str, str] = {}
        x, want = make_inputs(w, device), ()
        for name, prepare in (OURS | PEERS).items():
            try:
                forward, backward_for = prepare(w, x)
                out, backward = forward(), backward_for(name in OURS)
                got = (*out, *backward())
                want = want or tuple(t.detach() for t in got)
                expect_agreement(got, want)
                self.passes[name] = forward, backward
            except Exception as error:  # peers refuse in many ways; the reason is kept
                if name in OURS:
                    raise RuntimeError(f"it fails through {name}") from error
                self.absent[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
        self.jax_step = interfaces.jax_step(w, x)
        expect_agreement([torch.from_dlpack(array) for array in jax.block_until_ready(self.jax_step())], want)
        busy_us(self.jax_step, device, 1, jax.block_until_ready)  # the profiler is slow to start

    def measure(self, rounds: int) -> dict[str, Any]:
        steps = {(name, index): step for name, pair in self.passes.items() for index, step in enumerate(pair)}
        us = median_us(steps, rounds, self.device)
        device_us = {name: [round(us[name, index], 1) for index in (0, 1)] for name in self.passes}
        busy = {"jax": busy_us(self.jax_step, self.device, 3, jax.block_until_ready)}
        for name in PEERS.keys() & self.passes.keys():
            busy[name] = busy_us(partial(in_turn, self.passes[name]), self.device, 3)
        return {"shape": described(self.w), "us": device_us, "busy_us": busy, "absent": self.absent}


def in_turn(steps: Sequence[Callable[[], object]]) -> None:
    for step in steps:
        step()


def described(w: Workload) -> str:
    rows = f"{len(w.lengths)} x {'up to ' * w.packed}{max(w.lengths)}"
    return f"{w.name}: {rows}; {w.heads}:{w.kv_heads} x {w.dim}; {w.window}"


def ratios(row: dict[str, Any]) -> dict[str, float]:
    """The better peer's time over each interface's. JAX has a stream of its own, so its time is the profiler's."""
    if not (peers := [name for name in PEERS if name in row["us"]]):
        return {}
    best = min(sum(row["us"][name]) for name in peers)
    through_jax = min(row["busy_us"][name] for name in peers) / row["busy_us"]["jax"]
    return {name: best / sum(row["us"][name]) for name in OURS} | {"jax": through_jax}


def line(row: dict[str, Any]) -> str:
    times = [f"{name}={forward:.0f}+{backward:.0f}" for name, (forward, backward) in row["us"].items()]
    speeds = [f"{name} {ratio:.2f}x" for name, ratio in ratios(row).items()]
    absent = [f"\n    no {name}: {reason}" for name, reason in row["absent"].items()]
    return f"{row['shape']:52} {' '.join(times)} jax={row['busy_us']['jax']:.0f} | {', '.join(speeds)}{''.join(absent)}"


def summary(rows: list[dict[str, Any]]) -> str:
    scored = {row["shape"].split(":")[0]: ratios(row) for row in rows if ratios(row)}
    lines = [f"{len(scored)} of {len(rows)} shapes have a peer"]
    for name in [*OURS, "jax"] if scored else []:
        ranked = sorted((speeds[name], shape) for shape, speeds in scored.items())
        slow = [f"{shape} ({ratio:.2f})" for ratio, shape in ranked if ratio < TARGET]
        mean = geometric_mean(ratio for ratio, _ in ranked)
        lines.append(f"{name}: mean {mean:.2f}, lowest {ranked[0][0]:.2f}; under {TARGET}: {', '.join(slow) or 'none'}")
    return "\n".join(lines)


def take_turns(share: list[Workload | None], barrier: Any, lock: Any, args: argparse.Namespace) -> list[dict[str, Any]]:
    """Between the two barriers only the holder of the lock works."""
    rows = []
    for w in share:
        try:
            trial = w and Trial(w, args.device)
        except (RuntimeError, ArithmeticError):  # the other shapes are still worth their time
            trial = None
            print(described(w), traceback.format_exc(), flush=True)
        barrier.wait()
        if trial:
            with lock:
                rows.append(trial.measure(args.rounds))
                print(line(rows[-1]), flush=True)
                if args.jsonl:
                    with args.jsonl.open("a") as file:
                        print(json.dumps(rows[-1]), file=file)
        barrier.wait()
        del trial
        torch.cuda.empty_cache()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", type=int, help="the shapes' numbers, from 0 to 59; all when left out")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--most-rows", type=int, help="cut batches and lengths to this, for a trial on the CPU")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 12))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--jsonl", type=Path, help="append each row to this file")
    args = parser.parse_args()
    chosen = [w for w in shapes() if not args.only or int(w.name) in args.only]
    if most := args.most_rows:
        chosen = [replace(w, lengths=tuple(min(length, most) for length in w.lengths[:most])) for w in chosen]
    if not chosen:
        parser.error("no such shape")

    count, context = min(args.processes, len(chosen)), multiprocessing.get_context("spawn")
    padded = chosen + [None] * (-len(chosen) % count)
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        barrier, lock = manager.Barrier(count), manager.Lock()
        shares = [pool.submit(take_turns, padded[first::count], barrier, lock, args) for first in range(count)]
        if failure := next(filter(None, (share.exception() for share in as_completed(shares))), None):
            barrier.abort()
            raise failure
    rows = [row for share in shares for row in share.result()]
    print(summary(rows))
    if len(rows) < len(chosen):
        parser.exit(1, f"Swath failed on {len(chosen) - len(rows)} shapes\n")


if __name__ == "__main__":
    main()
