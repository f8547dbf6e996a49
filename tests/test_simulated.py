"""Without a GPU, the kernels' covering set still runs: in the simulator."""

from pathlib import Path

import pytest

from harness import simulator


def simulate(multiprocessors, parts, *selection, sm=90):
    files = [Path(__file__).with_name(f"test_{part}.py") for part in parts]
    simulator.run_tests(*selection, *files, multiprocessors=multiprocessors, sm=sm)


# Few multiprocessors give each block many items; many split the items into parts.
@pytest.mark.parametrize(
    ("name", "multiprocessors", "sm"), [("hopper", 2, 90), ("hopper", 132, 90), ("portable", 128, 89)]
)
def test_covering_set(name, multiprocessors, sm):
    simulate(multiprocessors, ["reference", "wrong_lengths"], "-m", "sanitize", "-k", name, sm=sm)


def test_masks_skip_tiles():
    simulate(132, ["reference", "known_results"], "-k", "hopper and (sparse_mask or not_computed or expanded)")


def test_alibi_at_its_limits():
    simulate(132, ["known_results"], "-k", "hopper and alibi")


def test_items_in_parts_finish_with_few_blocks_resident():
    simulate(16, ["reference"], "-k", "hopper and q.1200-")


def test_fp8_at_its_limits():
    simulate(1, ["fp8"], "-k", "hopper and (range or hide_the_rest or drown or output_of_all or q-8192-64)")
