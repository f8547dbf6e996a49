"""The reference agrees with PyTorch's attention, and the comparison notices small faults."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from harness.case import Case
from harness.compare import accuracy_fault
from harness.inputs import make_inputs
from harness.reference import reference
from harness.run import poisoned
from harness.table import CASES


def test_reference_agrees_with_pytorch():
    x = make_inputs(Case((30, 30), (50, 50), heads=(4, 2), causal=True, diagonal="top_left"), "cpu")
    q, k, v = (t.double().transpose(1, 2).requires_grad_() for t in (x.q, x.k, x.v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    out.backward(x.d_out.double().transpose(1, 2))
    exact, _ = reference(x, torch.float64)
    for name, want in {"out": out, "d_q": q.grad, "d_k": k.grad, "d_v": v.grad}.items():
        torch.testing.assert_close(exact[name], want.transpose(1, 2))


@pytest.mark.parametrize("name", ["out", "lse", "d_q", "d_k", "d_v"])
def test_a_window_off_by_one_is_noticed(name):
    x = make_inputs(Case((700,), window=(500, 0)), "cpu")
    (exact, _), (plain, _) = reference(x, torch.float64), reference(x, torch.bfloat16)
    wrong, _ = reference(replace(x, case=replace(x.case, window=(501, 0))), torch.float64)
    assert accuracy_fault(name, exact[name].float(), exact[name], plain[name]) is None
    assert accuracy_fault(name, wrong[name], exact[name], plain[name])


def test_new_memory_is_poisoned():
    with poisoned():
        assert torch.empty(9).isnan().all()
        assert torch.empty(8, dtype=torch.uint8).view(torch.float32).isnan().all()


def test_a_soak_counts_its_cases():
    command = [sys.executable, "-m", "harness.soak", "cpu", "12", "--families", "4", "--processes", "2"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "12 passed and 0 failed of 12, in 4 families" in result.stdout


def test_cases_have_names_of_their_own():
    assert len({str(case) for case in CASES}) == len(CASES)
