"""The attention problems that speed is judged on, and the least time that each can take."""

from __future__ import annotations

import random
from dataclasses import dataclass

import numpy as np

# Ceilings of an H100 SXM on random data: an 8192^3 matrix product and a device-to-device copy.
PEAK_FLOPS = {"bf16": 800e12, "fp16": 800e12, "fp8": 1500e12}
PEAK_BYTES = 3.0e12


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    lengths: tuple[int, ...]  # keys per sequence
    heads: int
    kv_heads: int
    dim: int
    window: tuple[int, int] = (-1, -1)  # inclusive; -1 is unbounded; bottom-right diagonal
    queries: int | None = None  # per sequence, where it differs from the keys
    v_dim: int | None = None
    packed: bool = False
    dtype: str = "bf16"
    dropout: float = 0.0
    bias: bool = False  # [1, heads, queries, keys], with its gradient
    alibi: bool = False
    sinks: bool = False
    max_logit: bool = False
    train: bool = True
    # Other ways to state the same problem, which only Swath is timed on.
    layout: str = "bshd"
    as_key_range: bool = False
    as_mask: bool = False
    page_size: int = 0

    @property
    def query_lengths(self) -> tuple[int, ...]:
        return (self.queries,) * len(self.lengths) if self.queries else self.lengths

    @property
    def out_dim(self) -> int:
        return self.v_dim or self.dim

    def key_ranges(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each sequence, the first key that each query sees and the end of its keys."""
        left, right = self.window
        ranges = []
        for n_q, n_kv in zip(self.query_lengths, self.lengths, strict=True):
            centre = np.arange(n_q) + n_kv - n_q
            first = np.zeros(n_q, int) if left < 0 else np.maximum(centre - left, 0)
            end = np.full(n_q, n_kv) if right < 0 else np.minimum(centre + right + 1, n_kv)
            ranges.append((first, end))
        return ranges

    def visible(self) -> tuple[int, int]:
        """Query-key pairs of one head inside the band, and keys that some query sees."""
        pairs = keys = 0
        for first, end in self.key_ranges():
            pairs += int(np.maximum(end - first, 0).sum())
            keys += int(end.max() - first.min())
        return pairs, keys

    def flops(self, backward: bool) -> int:
        depth = 3 * self.dim + 2 * self.out_dim if backward else self.dim + self.out_dim
        return 2 * self.visible()[0] * self.heads * depth

    def floor_us(self, backward: bool) -> float:
        """The larger of arithmetic time and the time to touch each needed byte once."""
        width = (self.dim + self.out_dim) * (1 if self.dtype == "fp8" else 2)
        moved = (sum(self.query_lengths) * self.heads + self.visible()[1] * self.kv_heads) * width
        if backward:
            moved += (sum(self.query_lengths) * self.heads + sum(self.lengths) * self.kv_heads) * width
        return 1e6 * max(self.flops(backward) / PEAK_FLOPS[self.dtype], moved / PEAK_BYTES)


def documents(total: int, median: int, longest: int, seed: int) -> tuple[int, ...]:
    """Log-normal document lengths that fill `total` tokens."""
    rng = random.Random(seed)
    lengths: list[int] = []
    while (room := total - sum(lengths)) > 0:
        lengths.append(min(room, longest, max(8, round(median * rng.lognormvariate(0, 0.9)))))
    return tuple(lengths)


CAUSAL = (-1, 0)

WORKLOADS = [
    Workload("llama3", "dense", (8192,) * 2, 32, 8, 128, CAUSAL),
    Workload("gpt2", "dense", (1024,) * 32, 12, 12, 64, CAUSAL),
    Workload("diffusion", "dense", (8192,), 24, 24, 128),
    Workload("gemma3-global", "dense", (8192,) * 2, 16, 8, 256, CAUSAL),
    Workload("mla-max-logit", "dense", (8192,), 32, 32, 192, CAUSAL, v_dim=128, max_logit=True),
    Workload("mistral", "window", (32768,), 32, 8, 128, (4095, 0)),
    Workload("gemma3-local", "window", (8192,) * 2, 16, 8, 256, (1023, 0)),
    Workload("gpt-oss", "window", (8192,) * 2, 64, 8, 64, (127, 0), sinks=True),
    Workload("modernbert", "window", (8192,) * 8, 16, 16, 64, (64, 64)),
    Workload("longformer", "window", (4096,) * 8, 16, 16, 64, (256, 256)),
    Workload("lookahead", "window", (16384,) * 2, 32, 8, 128, (192, 64)),
    Workload("chunked-prefill", "window", (8192,) * 8, 32, 8, 128, (1023, 0), queries=1024),
    Workload("sft", "packed", documents(32768, 400, 8192, 1), 32, 8, 128, CAUSAL, packed=True),
    Workload("embeddings", "packed", documents(65536, 60, 512, 2), 16, 16, 64, packed=True),
    Workload("packed-window", "packed", documents(65536, 700, 8192, 3), 16, 16, 64, (64, 64), packed=True),
    Workload("bert-dropout", "score", (512,) * 64, 16, 16, 64, dropout=0.1),
    Workload("t5-bias", "score", (1024,) * 16, 16, 16, 64, bias=True),
    Workload("bloom-alibi", "score", (4096,) * 2, 32, 32, 128, CAUSAL, alibi=True),
    Workload("window-dropout", "score", (4096,) * 8, 16, 16, 64, (256, 256), dropout=0.1),
    Workload("fp8-llama3", "fp8", (8192,) * 2, 32, 8, 128, CAUSAL, dtype="fp8"),
    Workload("fp8-diffusion", "fp8", (8192,), 24, 24, 128, dtype="fp8"),
    Workload("fp8-mistral", "fp8", (32768,), 32, 8, 128, (4095, 0), dtype="fp8"),
    Workload("decode-batch", "decode", (8192,) * 64, 32, 8, 128, queries=1, train=False),
    Workload("decode-long", "decode", (131072,), 32, 8, 128, queries=1, train=False),
    Workload("speculate-window", "decode", (8192,) * 64, 32, 8, 128, (1023, 0), queries=4, train=False),
]
