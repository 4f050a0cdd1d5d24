"""`benchmarks.gpu`, which `make test-gpu` runs at its full size."""

import json
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu.models import MODELS
from tests.support.examples import ROOT


@pytest.mark.parametrize(("name", "count"), [("gpt2", 124_439_808), ("resnet50", 25_557_032)])
def test_the_models_have_their_published_sizes(name, count):
    with torch.device("meta"):
        model = MODELS[name](small=False).model
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.long
def test_it_compares_the_same_training(tmp_path):
    path = tmp_path / "figures.json"
    command = [sys.executable, "-m", "benchmarks.gpu", "--cpu", "--json", path]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    figures = json.loads(path.read_text())
    assert list(figures) == ["gpt2", "resnet50"]
    for systems in figures.values():
        assert list(systems) == ["DDP", "Surefoot", "Surefoot, exact"]
        assert all(each["seconds"] > 0 and each["peak_bytes"] > 0 for each in systems.values())
        first, *others = (each["losses"] for each in systems.values())
        assert len(set(first)) > 1 and others == [pytest.approx(first, rel=1e-3)] * 2
    assert ran.stdout.count("| Surefoot, exact |") == 2
