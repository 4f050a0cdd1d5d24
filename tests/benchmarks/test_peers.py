"""The peer benchmark's arithmetic, and that it still runs."""

import json
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks.peers import environments, report, trials
from benchmarks.peers.measures import ROWS
from benchmarks.peers.report import Case
from benchmarks.peers.runs import Step
from benchmarks.peers.turns import take_turns


def test_throughput_counts_a_repeated_step_once_and_a_shrunken_one_in_part():
    ends = [(0, 1, 1), (0, 1.1, 1), (1, 2, 1), (0, 5, 1), (1, 6, 1), (2, 7, 0.5), (3, 11, 1)]
    steps = [Step(1, index, 0, ended, 0, part, 0, False) for index, ended, part in ends]
    assert trials.throughput(steps, 0, 10) == 2.5 / 10


class MinuteSteps:
    """A run that takes one more step whenever it is waited for."""

    freeze = thaw = go_on_for = lambda *_: None

    def reach(self, index):
        self.steps = [Step(1, done, 0, 0, 2.3, 1, 0, False) for done in range(index + 1)]

    def until(self, condition):
        while not condition():
            last = self.steps[-1]
            ended = max(last.ended, time.monotonic()) + 60
            self.steps.append(last._replace(index=last.index + 1, ended=ended))


def test_a_step_that_outlasts_its_turn_is_timed():
    figures = take_turns(lambda _: nullcontext(MinuteSteps()), ["slow"], rounds=1, seconds=1)
    assert figures == {"slow": [{"step": pytest.approx(60), "loss": pytest.approx(2.3)}]}


def test_targets_are_judged_on_medians_in_the_right_direction():
    def judged(figure, values):
        row = next(row for row in ROWS if row.figure == figure)
        results = {
            Case(row.trial.__name__, row.model, system): [{figure: value} for value in runs]
            for system, runs in values.items()
        }
        systems = report.summarise(row, results)["systems"]
        return {system: entry.get("met") for system, entry in systems.items()}

    stalls = {"surefoot": [0.3, 0.1, 9], "torchft": [0.5], "torchrun": [5]}
    assert judged("stall", stalls) == {"surefoot": None, "torchft": False, "torchrun": True}
    kept = {"surefoot": [0.84], "torchft": [0.9], "torchrun": [0.6]}
    assert judged("kept", kept) == {"surefoot": False, "torchft": False, "torchrun": True}


def test_a_ratio_of_steps_is_taken_round_by_round_with_its_standard_error():
    row = next(row for row in ROWS if row.measure == "one-batch")
    turns = zip(row.systems, ([1.1, 2.42, 3.993], [1, 2, 3]), strict=True)
    results = {Case("take_turns", row.model, it): [{"step": s} for s in all] for it, all in turns}
    peer = report.summarise(row, results)["systems"]["ddp-one-batch"]
    assert [peer["ratio"], peer["error"]] == pytest.approx([1.21, 0.0666], abs=1e-4)


@pytest.mark.slow
def test_a_peers_environment_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(environments, "FOLDER", tmp_path)
    monkeypatch.setitem(environments.REQUIREMENTS, "peer", ["numpy"])
    subprocess.run([environments.python_of("peer"), "-c", "import numpy, surefoot"], check=True)


@pytest.mark.parametrize(("loss", "problems"), [(2.30001, 0), (2.301, 1), (float("nan"), 1)])
def test_systems_whose_losses_differ_are_reported(loss, problems):
    losses = {"surefoot": 2.3, "torchrun": loss}
    results = {Case("take_turns", "mlp", system): [{"loss": losses[system]}] for system in losses}
    assert len(report.unequal_work(results)) == problems


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.long
def test_a_quick_run_beside_torchrun(tmp_path):
    command = [sys.executable, "-m", "benchmarks.peers", "--quick", "--cpu", "--models", "mlp"]
    command += ["--measures", "step", "kill", "--systems", "surefoot", "torchrun"]
    command += ["--json", tmp_path / "all.json", "--chart", tmp_path / "chart.svg"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    step, _, redone = json.loads((tmp_path / "all.json").read_text())["rows"]
    assert step["systems"]["torchrun"]["ratio"] > 0
    assert {name: entry["median"] for name, entry in redone["systems"].items()} == {
        "surefoot": 0,
        "torchrun": 3,
    }
    assert len(ElementTree.parse(tmp_path / "chart.svg").findall("{*}g")) == 3
