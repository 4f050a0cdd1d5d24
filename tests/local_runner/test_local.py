"""A script with no server: `python train.py`, `surefoot run` and `surefoot verify`."""

import subprocess
import sys

import pytest
import torch

from surefoot.jobs.spec import JobSpec
from surefoot.local_runner.verify import verify
from tests.support.cases import REGRESSION, script
from tests.support.jobs import FAULTS, run

LOOP = """
import sys
model.insert(2, nn.Dropout(0.2))
opt = torch.optim.SGD(model.parameters(), lr=run.params.get("lr", 0.1))
run.track(model=model, opt=opt)
held = HELD
for step in run.steps(data, batch_size=4, micro_batch_size=2, epochs=5):
    opt.param_groups[0]["lr"] = held.setdefault("rate", opt.defaults["lr"])
    opt.zero_grad()
    step.log(loss=step.backward(loss_fn))
    opt.step()
    if step.ends_epoch:
        held["rate"] /= 2
print("ray" in sys.modules, run.id, sys.argv[1:])
"""
GOOD = script(REGRESSION, LOOP.replace("HELD", "run.state"))


def _write(folder, text):
    (folder / "train.py").write_text(text)
    (folder / "faults.py").write_text(FAULTS)


def _python(folder, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_plain_python_needs_no_ray(tmp_path):
    _write(tmp_path, GOOD)
    done = _python(tmp_path, "train.py")
    assert done.stdout == "False local []\n", done.stderr
    assert "step 50/50  loss " in done.stderr
    assert "0.weight" in torch.load(tmp_path / "outputs" / "model.pt")


def test_run_gives_the_clusters_result(tmp_path):
    _write(tmp_path, GOOD)
    (tmp_path / "job.yaml").write_text("entrypoint: train.py --wide\nexact: true\nseed: 4\n")
    done = _python(tmp_path, "-m", "surefoot_api.cli", "run", "job.yaml", "--set", "params.lr=3e-2")
    digest = run(tmp_path, GOOD, 2, exact=True, seed=4, params={"lr": 0.03}).report.digest
    assert done.stdout == f"False local ['--wide']\ndigest {digest}\n", done.stderr


def _verify(folder, text, **spec):
    _write(folder, text)
    return verify(JobSpec.model_validate({"entrypoint": "train.py", **spec}), folder, print)


@pytest.mark.parametrize("spec", [{}, {"scaling": {"factor": 2}}, {"compress": "bf16"}])
def test_verify_passes_a_sound_script(tmp_path, spec):
    verdict = _verify(tmp_path, GOOD, **spec)
    assert verdict.same, verdict.explanation
    assert "after each of 16 steps in 1 loop" in verdict.explanation


def test_verify_tells_a_script_that_never_repeats_itself(tmp_path):
    verdict = _verify(tmp_path, GOOD.replace("manual_seed(5)", "manual_seed(os.getpid())"))
    assert not verdict.same and "before anything was disturbed" in verdict.explanation


def test_verify_says_that_a_periodic_method_makes_no_such_promise(tmp_path):
    verdict = _verify(tmp_path, GOOD, sync="diloco")
    assert not verdict.same and "--set sync=allreduce" in verdict.explanation
