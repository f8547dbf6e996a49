"""Many more random cases than the tests have time for. They come in families, whose members share their kernels."""

import argparse
import multiprocessing
import random
import signal
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from multiprocessing.connection import wait

import torch
import torch.fx.experimental.symbolic_shapes  # each worker's first backward pass would import it

from harness.case import random_case, random_fp8_case
from harness.compare import bits_fault
from harness.inputs import make_inputs
from harness.table import TAKES

FIRST_SEED = 20_000  # past those of the tests
LARGEST = (4, 16, 270, 270)  # batch, heads, queries and keys
MOST_WORK = 8e7  # a case that is over it is drawn again, since the reference runs on one core
NARROW_BAND = 640  # the hopper kernels fit their tiles to a band up to this wide


def family_of(backend, number):
    """A case that stands for what a kernel is compiled for. A narrow band's width is kept as (width - 1, 0)."""
    seed, rng = FIRST_SEED + number, random.Random(number)
    dtypes = ["bfloat16", "float16"] + ["float32"] * (backend != "hopper")
    case = random_fp8_case(FIRST_SEED + number // 4) if number % 4 == 3 else random_case(seed, number % 4, dtypes)
    return replace(
        case,
        heads=(rng.choice([1, 1, 2, 3, 4, 7, 8]), 1),
        window=rng.choice([None, None, (rng.randint(0, 40), 0), (rng.randint(41, 300), 0)]),
        scale=rng.choice([None] * 9 + [-0.2]),
        page_size=rng.choice([0] * 9 + [16]),
        batch_invariant=rng.random() < 0.1,
    )


def member_of(family, seed):
    rng = random.Random(seed)

    def axes():
        return "".join(rng.choice([axis, axis, "1"]) for axis in "bhqk")

    def near(size):
        return size and rng.choice([size, size, rng.randint((size - 1) // 8 * 8 + 1, size)])

    while True:
        drawn = random_case(rng.getrandbits(64), False, [family.dtype])
        heads = (family.heads[0] * drawn.heads[1], drawn.heads[1])
        pairs, rows = sum(map(int.__mul__, drawn.q, drawn.keys)), drawn.rows(drawn.q) + drawn.rows(drawn.keys)
        rows *= 1 if drawn.packed else len(drawn.q)
        if heads[0] * (pairs + 40 * rows) * (family.dim + family.out_dim + 100) <= MOST_WORK:
            break
    if family.window:
        right = rng.choice([0, rng.randint(0, family.window[0])])
        window = (family.window[0] - right, right)
    else:
        ends = [rng.choice([None, None, NARROW_BAND]), rng.choice([None, 0, rng.randint(1, 200)])]
        window = tuple(rng.sample(ends, 2))
    bias = family.bias and axes()
    free = ("q", "kv", "batching", "layout", "view", "diagonal", "max_seqlen", "index_dtype")
    return replace(
        family,
        **{name: getattr(drawn, name) for name in free},
        heads=heads,
        dim=near(family.dim),
        v_dim=near(family.v_dim),
        causal=window[1] == 0 and rng.random() < 0.5,
        window=window,
        scale=rng.choice([family.scale, 0.0]) if family.scale else drawn.scale,
        bias=bias,
        bias_holes=bias.endswith("k") and rng.random() < 0.3,
        mask=family.mask and axes()[:3] + "k",
        key_range=family.key_range and rng.choice(["documents", "prefix", "random"]),
        alibi=family.alibi and rng.choice(["h", "bh"]),
        softcap=family.softcap and rng.choice([1.5, 30.0]),
        dropout_p=family.dropout_p and rng.choice([0.1, 0.5]),
        page_size=family.page_size and rng.choice([16, 64, 256]),
        lse_gradient=(family if family.fp8 else drawn).lse_gradient,
    )


def work(backend, families, count, taken, counts):
    """Takes families until none is left. An exception ends the process, since CUDA's errors are for good."""
    from harness.backends import device_of  # this starts CUDA
    from harness.run import accuracy_faults, dropout_mask, poisoned, runner

    device = torch.device(device_of(backend))
    kept_at = cache(lambda rate: dropout_mask(backend, LARGEST, rate).cpu())

    def upload(tensor):
        """With the NaN round it, and without a wait."""
        whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        whole = (whole if device.type == "cpu" else whole.pin_memory()).to(device, non_blocking=True)
        return whole.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def faults_of(case):
        x = make_inputs(case, "cpu")
        run = runner(x, backend, upload)
        with poisoned():
            both = run(), run()
        got, again = ({name: t.to("cpu", non_blocking=True) for name, t in each.items()} for each in both)
        torch.get_device_module(device).synchronize()
        kept = kept_at(case.dropout_p)[:, : case.heads[0]] if case.dropout_p else None
        return accuracy_faults(x, got, kept, backend) + [bits_fault(name, again[name], got[name]) for name in got]

    while (number := add_one(taken, 0)) < families:
        family = family_of(backend, number)
        for seed in range(number, count, families):
            case, faults = member_of(family, seed), ["an exception"]
            try:
                faults = [fault for fault in faults_of(case) if fault]
            finally:
                add_one(counts, bool(faults))
                if faults:
                    print(f"FAILED {case!r}: {' | '.join(faults)}", flush=True)


def add_one(array, index):
    with array.get_lock():
        array[index] += 1
        return array[index] - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=TAKES)
    parser.add_argument("count", type=int)
    parser.add_argument("--families", type=int, default=64)
    parser.add_argument("--processes", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--seconds", type=float, default=torch.inf, help="stops after this long")
    args = parser.parse_args()
    torch.set_num_threads(1)
    context, began = multiprocessing.get_context("fork"), time.monotonic()
    taken, counts = context.Array("i", 1), context.Array("i", 2)
    job = (args.backend, args.families, args.count, taken, counts)
    workers = [context.Process(target=work, args=job, daemon=True) for _ in range(args.processes)]
    for worker in workers:
        worker.start()

    def progress():
        (passed, failed), (begun,) = counts.get_obj(), taken.get_obj()  # a worker may have died with the lock
        text = f"{passed} passed and {failed} failed of {args.count}, in {min(begun, args.families)} families"
        print(f"{time.monotonic() - began:4.0f} s: {text}", flush=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while alive := [worker.sentinel for worker in workers if worker.is_alive()]:
            if (left := began + args.seconds - time.monotonic()) <= 0:
                break
            if not wait(alive, min(left, 5)):
                progress()
    progress()
    for worker in workers:
        if worker.exitcode:
            print(f"a worker ended with status {worker.exitcode}")
        worker.kill()
    parser.exit(0 if counts.get_obj()[0] == args.count else 1)


if __name__ == "__main__":
    main()
