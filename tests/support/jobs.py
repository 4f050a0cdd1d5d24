"""Real jobs under a real supervisor, with the test in the controller's place."""

import io
import itertools
import textwrap
import zipfile
from dataclasses import replace

import torch

from surefoot.checkpoints import catalog
from surefoot.checkpoints.start import copy_start
from surefoot.jobs.spec import JobSpec
from surefoot.local_runner.runner import LocalRunner
from surefoot.protocol.reports import Event, Launch, LogLine, MetricPoint, Request
from surefoot.storage import Storage
from tests.support import devices

# Scripts can `from faults import ...`.
FAULTS = '''
import os, signal, pathlib

def once(name):
    """True for the first process of the job that asks."""
    try:
        pathlib.Path(os.environ["MARKS"], name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True

def die_once(name="died"):
    if once(name):
        os.kill(os.getpid(), signal.SIGKILL)
'''

_numbers = itertools.count()


class Job(LocalRunner):
    """`Job(tmp_path, script, workers=2, breakpoints=[3], exact=True)`; other keywords are spec."""

    def __init__(self, folder, script, workers=1, breakpoints=(), begin=None, files=None, **spec):
        job_id = f"job{next(_numbers)}"
        self.marks = folder / f"{job_id}-marks"
        self.marks.mkdir()
        self.storage = Storage(str(folder / "storage")).job(job_id)
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as code:
            for name, text in {"train.py": script, "faults.py": FAULTS, **(files or {})}.items():
                code.writestr(name, textwrap.dedent(text))
        self.storage.write(catalog.CODE, archive.getvalue())
        secrets, patience = spec.pop("secret_values", {}), spec.pop("patience", 120)
        if source := spec.pop("source", None):
            only, step = (spec["start_from"].get(key) for key in ("only", "step"))
            copy_start(source.storage, self.storage, with_artifacts=only is None, step=step)
        device = spec.pop("device", devices.chosen)
        resources = {"cpu": 1, "gpu": int(device != "cpu")}
        defaults = {"entrypoint": "train.py", "workers": workers, "resources": resources}
        launch = Launch(
            job_id,
            1,
            JobSpec.model_validate(defaults | spec),
            str(folder / "storage"),
            str(folder / "cache"),
            secrets,
            {"MARKS": str(self.marks)},
            tuple(breakpoints),
        )
        super().__init__(launch, workers, begin or devices.attempt(device), patience)

    def until(self, condition):
        try:
            return super().until(condition)
        except TimeoutError as error:
            raise AssertionError(f"{error}\n{self.story()}") from None

    def run_to(self, step):
        report = super().run_to(step)
        assert report.breakpoint == step, self.story()
        return report

    def succeed(self):
        report = self.finish()
        assert report.phase == "succeeded", self.story()
        return report

    def fail(self):
        report = self.finish()
        assert report.phase == "failed", self.story()
        return report

    def ask(self, what, steps=0):
        """By worker, its answer to a request for a stack or a profile."""
        self.orders = replace(self.orders, requests=(Request(len(self.records), what, steps),))
        self.until(lambda report: len(self.events(what)) == len(report.workers))
        return {event.worker: event.data for event in self.events(what)}

    def events(self, kind=None):
        return [r for r in self.records if isinstance(r, Event) and kind in (None, r.kind)]

    def lines(self):
        return [record.text for record in self.records if isinstance(record, LogLine)]

    def metric(self, name):
        """By step, as the store would hold it."""
        points = (r for r in self.records if isinstance(r, MetricPoint) and r.name == name)
        return dict(sorted({point.step: point.value for point in points}.items()))

    def artifact(self, path):
        return self.storage.read(catalog.list_artifacts(self.storage)[path].location)

    def load(self, path="model.pt"):
        return torch.load(io.BytesIO(self.artifact(path)), map_location="cpu")

    def story(self):
        told = [
            f"{r.worker}| {r.text}" if isinstance(r, LogLine) else f"[{r.step}] {r.message}"
            for r in self.records
            if isinstance(r, LogLine | Event)
        ]
        return "\n".join([*told[-80:], self.report.reason, self.report.error or ""])


def run(folder, script, workers=1, **more):
    """A job that has succeeded undisturbed."""
    with Job(folder, script, workers, **more) as job:
        job.succeed()
    return job
