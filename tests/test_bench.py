"""The benchmarks' own logic, on the CPU: a wrong harness would time or score the wrong thing."""

import json
import re
import threading
from argparse import Namespace
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

from harness.xla import on_cpu  # noqa: F401


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    return import_module


@pytest.mark.parametrize(
    "changes",
    [
        {"window": (20, 3), "layout": "sbhd", "sinks": True},
        {"window": (20, 0), "queries": 30, "as_key_range": True},
        {"window": (-1, 0), "lengths": (50, 7, 90), "packed": True, "max_logit": True},
        {"window": (-1, 0), "lengths": (50, 7, 90), "packed": True, "as_key_range": True},
        {"bias": True, "alibi": True, "dtype": "fp16"},
        {"window": (20, 0), "dtype": "fp8"},
        {"queries": 1, "train": False, "page_size": 16},
    ],
    ids=str,
)
def test_swath_is_given_the_workload_that_is_checked(bench, changes):
    inputs, verify = bench("inputs"), bench("timing").verify
    w = replace(bench("workloads").Workload("small", "test", (96, 96), 4, 2, 64), **changes)
    x = inputs.make_inputs(w, "cpu")
    out, *grads = inputs.reference(w, x)
    forward, backward = bench("contenders").ours(w, x)
    assert verify(w, forward, [out], repeatable=True) < 0.01
    assert not w.train or verify(w, backward(True), grads, repeatable=True) < 0.01
    with pytest.raises(ArithmeticError, match="wrong result"):
        verify(w, forward, [out.roll(1, 1)], repeatable=False)


def test_workloads_are_those_that_the_peers_were_timed_on(bench):
    score = bench("score")
    recorded = {row["workload"]: row["flops"] for row in score.read(score.RECORDED) if row["pass"] == "fwd"}
    assert {w.name: w.flops(backward=False) for w in bench("workloads").WORKLOADS} == recorded


def test_a_step_is_scored_against_the_best_of_each_pass(bench):
    def row(kind, absent=(), **us):
        return {"workload": "w", "group": "g", "pass": kind, "floor_us": 5, "us": us, "absent": absent}

    score = bench("score")
    rows = [row("fwd", cudnn=30, fa3=20), row("bwd", cudnn=60, fa3=70), row("det", cudnn=100, fa3=90)]
    rows += [row("fwd", swath=10), row("det", swath=30)]
    want = {"forward": 2, "step": 2, "step_det": 2.75, "step_cudnn": 2.25, "over_floor": 4}
    assert score.scores(score.tabulate(rows))["[g]"] == pytest.approx(want)
    assert score.scores(score.tabulate([*rows, row("det", absent=["swath"])]))["w"] == {"forward": 2}


def test_tiles_that_a_band_touches(bench):
    w = bench("workloads").Workload("small", "test", (256,), 1, 1, 64)
    counts = [bench("variants").tiles(replace(w, window=window)) for window in [(-1, -1), (-1, 0), (64, 0), (0, 0)]]
    assert counts == [16, 10, 7, 4]


def test_the_page_on_context_parallelism_has_the_planners_figures(bench, capsys):
    page = (Path(__file__).parents[1] / "docs/context-parallel.md").read_text()
    for table in (bench("scaling").print_traffic, bench("scaling").print_projection):
        table()
        assert capsys.readouterr().out in page


def test_the_chart_and_the_table_show_the_stored_results(bench):
    report = bench("report")
    assert report.table(report.stored()) in report.PAGE.read_text()
    assert report.chart(report.stored()) == report.CHART.read_text()


def test_a_run_becomes_rows_of_the_table(bench):
    report, score = bench("report"), bench("score")
    recorded = [row for row in score.read(score.RECORDED) if row["group"] == "packed"]
    results = report.measured([row | {"us": {"swath": row["us"]["fa3"] / 2}} for row in recorded])
    assert list(results) == ["sft", "embeddings", "packed-window", "[packed]"]
    assert results["sft"].keys() == report.stored()["sft"].keys()
    assert results["sft"]["forward"] == "2.00"
    assert report.table(results).count("\n") == 6


def test_the_wide_shapes_reach_the_ends_of_their_ranges(bench):
    shapes = bench("wide").shapes()

    def ends(values):
        return min(values), max(values)

    assert len({replace(w, name="") for w in shapes}) == 60
    assert ends([length for w in shapes for length in w.lengths]) == (17, 200_000)
    assert ends([len(w.lengths) for w in shapes]) == (1, 512)
    assert ends([w.dim for w in shapes]) == (32, 256)
    assert ends([sum(w.window) + 1 for w in shapes if w.window[0] >= 0]) == (1, 8192)


@pytest.mark.usefixtures("on_cpu")
def test_every_interface_is_timed_and_a_wrong_peer_is_left_out(bench, monkeypatch, tmp_path):
    wide, ours = bench("wide"), bench("contenders").ours
    monkeypatch.setattr(wide, "PEERS", {"right": ours, "wrong": lambda w, x: ours(replace(w, window=(1, 1)), x)})
    dense = bench("workloads").Workload("0", "wide", (40, 40), 3, 1, 40, (0, 0))
    packed = replace(dense, name="1", lengths=(30, 17), packed=True, window=(-1, 0))
    settings = Namespace(device="cpu", rounds=1, jsonl=tmp_path / "rows")
    rows = wide.take_turns([dense, None, packed], threading.Barrier(1), threading.Lock(), settings)
    assert [json.loads(line) for line in settings.jsonl.read_text().splitlines()] == rows
    assert [list(wide.ratios(row)) for row in rows] == [["torch", "module", "c", "jax"]] * 2
    assert all("out differs" in row["absent"]["wrong"] for row in rows)

    rows[1]["us"] = {"torch": [1, 3], "module": [1, 1], "c": [1, 1], "right": [1, 1], "wrong": [9, 0]}
    rows[1]["busy_us"]["wrong"] = 1
    assert "torch: mean 0.50, lowest 0.50; under 0.95: 1 (0.50)" in wide.summary(rows[1:])


def test_each_fp8_recipe_is_checked_and_timed(bench):
    line = bench("fp8").compare(bench("workloads").Workload("small", "test", (96, 96), 4, 2, 64, (20, 0)), "cpu", 1)
    errors = [float(error) for error in re.findall(r"x \(error ([\d.]+)\)", line)]
    assert len(errors) == 3
    assert all(0.02 < error < 0.12 for error in errors)


def test_a_wrong_fp8_result_fails_the_run_only_at_its_end(bench, monkeypatch, capsys):
    def compare(w, *_):
        if w.name == "llama3":
            raise ArithmeticError("wrong result")
        return w.name

    monkeypatch.setattr(bench("fp8"), "compare", compare)
    monkeypatch.setattr("sys.argv", ["fp8.py"])
    with pytest.raises(SystemExit, match="1"):
        bench("fp8").main()
    assert capsys.readouterr().out.endswith("wrong result\ndiffusion\nmistral\n")


@pytest.mark.parametrize(("error", "status"), [("UnsupportedError", 0), ("ArithmeticError", 1)])
def test_parity_fails_on_a_wrong_result_and_not_on_a_refusal(bench, monkeypatch, error, status):
    parity = bench("cudnn_parity")
    monkeypatch.setattr(parity, "CONTENDERS", {})
    monkeypatch.setattr(parity, "measure", lambda *_: [{"pass": "fwd", "absent": {"swath": f"{error}: why"}}])
    monkeypatch.setattr("sys.argv", ["cudnn_parity.py", "decode-batch"])
    assert parity.main() == status


def test_memory_grows_with_the_tokens(bench):
    growth = bench("growth")
    _, memory = growth.growth(replace(growth.KINDS[-1], heads=1, kv_heads=1, window=(3, 3)), 400, "cpu", 1)
    assert 9 < memory <= growth.LIMIT
