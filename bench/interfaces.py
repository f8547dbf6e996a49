"""Swath through its modules, C and JAX, for bfloat16 workloads with no option but a window and packing."""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from contenders import Prepared, Step, longest, through_autograd
from inputs import Inputs
from torch import Tensor
from workloads import Workload

import swath.torch

BENCH = Path(__file__).parent
FORWARD, BACKWARD = 0, 1  # as swath_pass
C_TYPES = {torch.bfloat16: 1, torch.float32: 3, torch.int32: 4}  # as swath_dtype


def module(w: Workload, x: Inputs) -> Prepared:
    form = ("thd", "padding") if w.packed else ("bshd", "no_mask")
    layer = swath.torch.DotProductAttention(w.heads, w.dim, w.kv_heads, 0.0, *form, window_size=w.window)
    starts = {"cu_seqlens_q": x.cu_seqlens, "cu_seqlens_kv": x.cu_seqlens} | longest(w)
    return through_autograd(w, x, lambda q, k, v, *_: layer(q, k, v, **starts).view_as(x.d_out))


class CTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * 4),
        ("strides", ctypes.c_int64 * 4),
    )


class CStep(ctypes.Structure):
    _fields_ = (
        ("tensors", CTensor * 10),
        ("window", ctypes.c_int64 * 2),
        ("longest", ctypes.c_int64),
        ("device_type", ctypes.c_int32),
        ("threads", ctypes.c_int32),
    )


@cache
def c_caller() -> ctypes.CDLL:
    library = Path(swath._native.__file__).parent / "lib/libswath.so"
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "from_c.so")
        flags = ["-O2", "-shared", "-fPIC", "-I", BENCH.parent / "include", "-o", built]
        subprocess.run(["cc", *flags, BENCH / "from_c.c", library], check=True)
        caller = ctypes.CDLL(str(built))
    caller.swath_last_error.restype = ctypes.c_char_p
    return caller


class FromC:
    """Both passes through the C API, on results and a workspace that are allocated once."""

    def __init__(self, w: Workload, x: Inputs) -> None:
        lse_shape = (w.heads, len(x.q)) if w.packed else (len(x.q), w.heads, x.q.shape[1])
        self.out, self.lse = torch.empty_like(x.d_out), x.q.new_empty(lse_shape, dtype=torch.float32)
        self.gradients = tuple(torch.empty_like(t) for t in (x.q, x.k, x.v))
        self.tensors = (x.q, x.k, x.v, self.out, self.lse, x.d_out, *self.gradients, x.cu_seqlens)
        views = tuple(
            CTensor() if t is None else CTensor(t.data_ptr(), C_TYPES[t.dtype], t.ndim, tuple(t.shape), t.stride())
            for t in self.tensors
        )
        self.step = ctypes.byref(
            CStep(views, w.window, max(w.lengths) * w.packed, x.q.is_cuda, torch.get_num_threads())
        )
        sizes = {kind: ctypes.c_size_t() for kind in (FORWARD, BACKWARD)}
        for kind, size in sizes.items():
            self.call("measure_workspace", kind, ctypes.byref(size))
        self.workspace = x.q.new_empty(max(size.value for size in sizes.values()), dtype=torch.uint8)
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream if x.q.is_cuda else None)
        self.resources = (ctypes.c_void_p(self.workspace.data_ptr()), ctypes.c_size_t(len(self.workspace)), stream)

    def call(self, function: str, *arguments: object) -> None:
        if getattr(c_caller(), function)(self.step, *arguments) != 0:
            raise RuntimeError(c_caller().swath_last_error().decode())

    def forward(self) -> tuple[Tensor, ...]:
        self.call("run_pass", FORWARD, *self.resources)
        return (self.out,)

    def backward(self) -> tuple[Tensor, ...]:
        """After `forward`."""
        self.call("run_pass", BACKWARD, *self.resources)
        return self.gradients

    def allocated_bytes(self) -> int:
        """All that a step needs besides its inputs, since the library allocates nothing on the device."""
        return sum(t.nbytes for t in (self.out, self.lse, *self.gradients, self.workspace))


def from_c(w: Workload, x: Inputs) -> Prepared:
    caller = FromC(w, x)

    def backward(_deterministic: bool) -> Step:
        caller.forward()
        return caller.backward

    return caller.forward, backward


def jax_step(w: Workload, x: Inputs) -> Callable[[], tuple[Any, ...]]:
    """One compiled call that gives out and three gradients."""
    import jax

    import swath.jax

    @jax.jit
    def step(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array, starts: jax.Array | None) -> tuple[Any, ...]:
        options = {"window": w.window, "cu_seqlens_q": starts, "cu_seqlens_kv": starts} | longest(w)
        out, pull_back = jax.vjp(lambda *qkv: swath.jax.attention(*qkv, **options), q, k, v)
        return out, *pull_back(d_out)

    arrays = jax.tree.map(jax.dlpack.from_dlpack, [x.q, x.k, x.v, x.d_out, x.cu_seqlens])
    return lambda: step(*arrays)
