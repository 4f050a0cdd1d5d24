"""Params in arguments, reasons, stacks, profiles and media, for a script on the library."""

import gzip
import io
import json

import pytest
from PIL import Image

from surefoot.checkpoints import catalog
from surefoot.protocol.reports import MediaItem
from tests.support.jobs import Job, run

pytestmark = pytest.mark.cpu

HEAD = """
import argparse, os, pathlib, sys, time, torch, surefoot
from faults import die_once
run = surefoot.init()
model = torch.nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), 0.01)
run.track(model=model, opt=opt)
data = torch.randn(64, 4)
def train(step):
    opt.zero_grad()
    step.log(loss=step.backward(lambda x: model(x).square().mean()))
    opt.step()
"""
STEPS = "run.steps(data, batch_size=8, micro_batch_size=4, max_steps={})"


def test_params_reach_argparse_and_those_never_read_are_named(tmp_path):
    script = f"""{HEAD}
parser = argparse.ArgumentParser()
for name in ("lr", "title", "sizes", "out", "literal"):
    parser.add_argument(f"--{{name}}")
args = parser.parse_args()
for step in {STEPS.format(4)}:
    train(step)
if run.is_leader:
    said = [args.lr, args.title, args.sizes, args.literal, run.params["model"].get("width")]
    pathlib.Path(args.out, "said").write_text(repr(said))
"""
    command = (
        "train.py --lr ${params.opt.lr} --title=${params.title} --sizes ${params.sizes} "
        "--out ${SUREFOOT_CHECKPOINT_DIR} --literal $${params.seed}"
    )
    params = {"opt": {"lr": 0.2, "eps": 1}, "title": "a 'b'; c", "sizes": [1, 2], "seed": 1}
    params["model"] = {"width": 8, "depth": 2}
    with Job(tmp_path, script, 2, [2], entrypoint=command, params=params) as job:
        job.kill(job.run_to(2).workers[0])
        job.succeed()
    assert job.artifact("said").decode() == repr(["0.2", "a 'b'; c", "[1,2]", "${params.seed}", 8])
    (unread,) = job.events("params_unread")
    assert unread.data["names"] == ["opt.eps", "seed", "model.depth"]


def test_params_that_are_passed_on_whole_all_count_as_read(tmp_path):
    job = run(tmp_path, f"{HEAD}print(dict(run.params))", params={"lr": 1})
    assert not job.events("params_unread")


def test_a_script_that_prints_its_error_and_exits_has_it_as_the_reason(tmp_path):
    script = "import sys; print('noise\\n' * 50 + 'Key lrr is not in struct\\n'); sys.exit(1)"
    with Job(tmp_path, script) as job:
        report = job.fail()
    assert report.reason == (
        f"The script exited with 1. It last printed: {'noise | ' * 7}Key lrr is not in struct"
    )


def test_a_dataset_that_hangs_in_a_loader_process_is_reported_with_its_own_line(tmp_path):
    script = f"""{HEAD}
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 64
    def __getitem__(self, i):
        if i == 40:
            read_from_dead_mount()
        return data[i]
def read_from_dead_mount():
    time.sleep(600)
for step in run.steps(Data(), batch_size=8, micro_batch_size=4, epochs=1, loader_workers=2):
    train(step)
"""
    with Job(tmp_path, script, step_timeout=8) as job:
        job.until(lambda _: job.events("worker_stuck"))
        (answer,) = job.ask("stack").values()
        job.until(lambda _: job.events("worker_lost"))
    line = f"line {script.splitlines().index('    time.sleep(600)') + 1}, in read_from_dead_mount"
    lost = job.events("worker_lost")[0].message
    assert line in lost and lost.count("Loader process") == 1
    assert line in answer["stack"] and answer["stack"].count("Process ") == 3
    assert "    train(step)" in answer["stack"]


def test_every_worker_is_profiled_for_so_many_steps(tmp_path):
    script = f"""{HEAD}
for step in {STEPS.format(10**6)}:
    train(step)
    time.sleep(0.01)
"""
    with Job(tmp_path, script, 2) as job:
        job.until(lambda report: [it.state for it in report.workers] == ["training"] * 2)
        paths = [answer["path"] for answer in job.ask("profile", 3).values()]
        job.until(lambda _: set(paths) <= catalog.list_artifacts(job.storage).keys())
    for path in paths:
        names = [
            it["name"] for it in json.loads(gzip.decompress(job.artifact(path)))["traceEvents"]
        ]
        assert names.count("Optimizer.step#SGD.step") == 3


def test_images_text_and_histograms_are_logged_by_step_through_the_leaders_death(tmp_path):
    script = f"""{HEAD}
for step in {STEPS.format(6)}:
    train(step)
    pixels = torch.zeros(3, 2, 5).index_fill(0, torch.tensor(step.index % 3), 1.0)
    values = torch.tensor([0.0, 0.0, step.index + 1, float("nan")])
    step.log(said=f"hunter2 {{step.index}}", seen=surefoot.Image(pixels), one=1,
             spread=surefoot.Histogram(values))
    if step.index == 3 and run.is_leader:
        die_once()
"""
    with Job(tmp_path, script, 2, [1], secret_values={"TOKEN": "hunter2"}) as job:
        job.run_to(1)
        job.succeed()
    items = {(it.name, it.step): it.data for it in job.records if isinstance(it, MediaItem)}
    assert job.events("worker_lost") and len(items) == 18 and len(job.metric("one")) == 6
    for step in range(6):
        assert items["said", step] == b"*** %d" % step
        image, spread = (
            Image.open(io.BytesIO(items["seen", step])),
            json.loads(items["spread", step]),
        )
        assert image.size == (5, 2) and image.getpixel((0, 0))[step % 3] == 255
        assert (spread["counts"][0], spread["edges"][-1], spread["not_finite"]) == (2, step + 1, 1)
