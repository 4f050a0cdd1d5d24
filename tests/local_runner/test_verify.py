"""`surefoot verify` notices when a piece of what keeps a disturbed job right is taken out."""

import pytest

from surefoot.jobs.spec import JobSpec
from surefoot.local_runner.verify import verify
from tests.support.cases import REGRESSION, script
from tests.support.jobs import FAULTS

pytestmark = pytest.mark.slow

FOLDS = """
import time
started, scores, best = time.time(), [], math.inf
log = open(run.output_dir / "log", "w")
for fold in range(2):
    model = nn.Linear(4, 1)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    run.track(model=model, opt=opt)
    for step in run.steps(data, batch_size=8, micro_batch_size=4, epochs=1):
        opt.zero_grad(); step.backward(loss_fn); opt.step()
        step.log(seconds=time.time() - started)
        if run.is_leader:
            print(step.index, file=log)
    scores.append(loss_fn((x, y)).item())
rate = 0.1
for step in run.steps(data, batch_size=8, micro_batch_size=4):
    opt.param_groups[0]["lr"] = rate = rate * 0.9
    opt.zero_grad(); step.backward(loss_fn); opt.step()
    (run.output_dir / f"trace-{os.getpid()}").touch()
"""
NOTHING = "lambda *_, **__: None"
VARIABLES = "from surefoot.training.variables.restoring import Restorer as it"
TAKEN_OUT = {
    "variables": (
        f"{VARIABLES}; it.apply = {NOTHING}",
        "model.weight is the first tensor that differs",
    ),
    "weights at a loop's end": (
        f"from surefoot.training.state import loop_end; loop_end.restore = {NOTHING}\n"
        "from surefoot.training.variables import restoring; restoring._is_number = lambda _: False",
        "but not the variable scores.",
    ),
    "logs": (
        f"from surefoot.workers import synced_folder; synced_folder.move_to_end = {NOTHING}",
        "but not the file log.",
    ),
    "the others' files": (
        f"run._session.files._followers.collect = {NOTHING}",
        "which the job did not keep",
    ),
}


def verdict_of(folder, *parts):
    (folder / "train.py").write_text(script(REGRESSION, *parts))
    (folder / "faults.py").write_text(FAULTS)
    return verify(JobSpec.model_validate({"entrypoint": "train.py"}), folder, print)


def test_every_loop_is_disturbed_and_a_timer_is_named_as_not_checked(tmp_path, capsys):
    verdict = verdict_of(tmp_path, FOLDS)
    assert verdict.same, verdict.explanation
    assert "each of 24 steps in 2 loops" in verdict.explanation
    assert "- the metric seconds, the file trace-" in verdict.explanation
    assert capsys.readouterr().out.count("adding a worker") == 2


@pytest.mark.parametrize("piece", TAKEN_OUT)
def test_a_missing_piece_is_noticed(tmp_path, piece):
    change, told = TAKEN_OUT[piece]
    verdict = verdict_of(tmp_path, change, FOLDS)
    assert not verdict.same and told in verdict.explanation, verdict.explanation


def test_code_that_needs_the_whole_loop_is_named_as_not_checked(tmp_path):
    train = """
    run.track(model=model)
    for step in run.steps(data, batch_size=8, micro_batch_size=4, max_steps=100):
        step.log(loss=step.backward(loss_fn))
    assert step.index == 99
    """
    verdict = verdict_of(tmp_path, train)
    assert verdict.same and "when its loops are shortened" in verdict.explanation
