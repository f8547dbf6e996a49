"""Checks that need a process of their own: `python -m harness.fresh CHECK BACKEND`. Importing this starts no CUDA."""

import gc
import multiprocessing
import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch

import swath.torch


def run_python(*arguments, **variables):
    paths = os.pathsep.join(map(str, [Path(__file__).parents[1], Path(swath.__file__).parents[1]]))
    environment = os.environ | variables | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False)


def step(x, backend):
    leaves = [x.detach().requires_grad_() for _ in "qkv"]
    out = swath.torch.attention(*leaves, window=(1, 0), backend=backend)
    return [out.detach(), *torch.autograd.grad(out, leaves, x)]


def fork_after_import(backend, device):
    def child():
        x = torch.ones(1, 300, 2, 64, dtype=torch.bfloat16, device=device)
        assert torch.equal(step(x, backend)[0], x)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    child()


@contextmanager
def spare_memory(size, device):
    """Only so many more bytes can be had, without taking any from other processes."""
    gc.collect()  # what a failed step left behind would come free in the next
    if device == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return
    usual = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)


def out_of_memory(backend, device):
    """Each large allocation of a step fails in turn, until there is room for all."""
    x = torch.randn(1, 1 << 10, 1, 128, dtype=torch.bfloat16, device=device).repeat(1, 128, 1, 1)
    want, got, messages = step(x, backend), None, []
    while got is None:
        with spare_memory(int((len(messages) + 0.5) * x.nbytes), device):
            try:
                got = step(x, backend)
            except RuntimeError as error:
                messages.append(str(error))
        assert len(messages) < 12, messages
    assert len(messages) >= 4, messages
    assert all("memory" in message for message in messages), messages
    assert all(map(torch.equal, got, want))


if __name__ == "__main__":
    check, name = sys.argv[1:]
    globals()[check](name, "cpu" if name == "cpu" else "cuda")
