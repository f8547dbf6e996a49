"""Checks a step, and times it on the GPU.

Steps take turns within each round. Every timed call starts with a cold L2 and with the host
already ahead of the device, so a figure is the median device time of all the kernels of one call.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any

import torch
from contenders import Step, ours
from inputs import make_inputs, sample
from torch import Tensor
from workloads import Workload

TOLERANCE = {"bf16": 0.01, "fp16": 0.01, "fp8": 0.2}  # relative L2 error
HOST_HEAD_START = 1_500_000  # device cycles


def verify(w: Workload, step: Step, expected: list[Tensor], repeatable: bool) -> float:
    """The worst relative error among the results; raises where they are wrong."""
    results = [t.detach().clone() for t in step()]
    errors = [float((sample(w, got) - want).norm() / want.norm()) for got, want in zip(results, expected, strict=True)]
    for error in errors:
        # Contenders draw different dropout masks; a rate of 0.1 moves a result by about a third.
        if not (0.1 < error < 0.6 if w.dropout else error < TOLERANCE[w.dtype]):
            raise ArithmeticError(f"wrong result: relative error {error:.3f}")
    for _ in range(3 * repeatable):
        if not all(torch.equal(a.float(), b.float()) for a, b in zip(results, step(), strict=True)):
            raise ArithmeticError("bits differ between runs")
    return round(max(errors), 5)


def queued_us(step: Callable[[], Any], device: str, calls: int, wait_for: Callable[[Any], Any] | None = None) -> float:
    """The mean of calls made back to back, on the host's clock. `wait_for` waits for results that are not PyTorch's."""
    began = time.perf_counter()
    for _ in range(calls):
        results = step()
    if wait_for:
        wait_for(results)
    torch.get_device_module(device).synchronize()
    return 1e6 * (time.perf_counter() - began) / calls


def busy_us(step: Callable[[], Any], device: str, calls: int, wait_for: Callable[[Any], Any] | None = None) -> float:
    """Likewise, but only the time in which the GPU has work, on any stream."""
    if device == "cpu":
        return queued_us(step, device, calls, wait_for)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        queued_us(step, device, calls, wait_for)
    work = [event.time_range for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    total = reached = 0.0
    for start, end in sorted((span.start, span.end) for span in work):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total / calls


def median_us(steps: dict[Any, Step], rounds: int, device: str = "cuda") -> dict[Any, float]:
    if device == "cpu":
        turns = [{name: queued_us(step, device, 1) for name, step in steps.items()} for _ in range(rounds)]
        return {name: statistics.median(turn[name] for turn in turns) for name in steps}
    evictor = torch.ones(32 << 20, device="cuda")
    spans: dict[Any, list[list[torch.cuda.Event]]] = {name: [] for name in steps}
    names = list(steps)
    for turn in range(rounds):
        for name in names if turn % 2 else reversed(names):
            start, end = span = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            evictor.sum()
            torch.cuda._sleep(HOST_HEAD_START)
            start.record()
            steps[name]()
            end.record()
            spans[name].append(span)
    torch.cuda.synchronize()
    return {name: 1e3 * statistics.median(a.elapsed_time(b) for a, b in spans[name]) for name in steps}


def run_once(w: Workload) -> None:
    forward, backward = ours(w, make_inputs(w))
    (backward(True) if w.train else forward)()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def compile_ahead(workloads: list[Workload]) -> None:
    """Fills Swath's kernel cache from several processes. Call it before CUDA starts in this one.

    A workload that fails here fails again, and is reported, when it is measured.
    """
    if len(workloads) > 2:
        processes = min(len(workloads), os.cpu_count() or 1, 10)
        with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
            wait([pool.submit(run_once, w) for w in workloads])
