"""What one run under `surefoot verify` has shown, and where two of them differ."""

import io
import pickle
import zipfile
from dataclasses import dataclass, field

from surefoot.checkpoints import catalog
from surefoot.local_runner.runner import LocalAttempt, LocalRunner
from surefoot.protocol import messages as m
from surefoot.protocol.reports import Event, Launch, MetricPoint, Report
from surefoot.storage import Storage


@dataclass
class Observed:
    traced: list[m.Trace | m.Results] = field(default_factory=list)
    report: Report = field(default_factory=lambda: Report("starting", ""))
    refusal: str | None = None
    # By what a message calls each: the metrics and the files.
    outputs: dict[str, object] = field(default_factory=dict)
    variables: dict[str, dict[int | None, int]] = field(default_factory=dict)  # by name and step

    def attempt(self, launch: Launch) -> LocalAttempt:
        attempt = LocalAttempt(launch, verifying=True)
        attempt.supervisor.traced = self.traced
        return attempt

    @property
    def steps(self) -> dict[int, m.Trace]:
        """By the number of steps finished."""
        return {it.step: it for it in self.traced if isinstance(it, m.Trace)}

    @property
    def after_a_loop(self) -> bool:
        """Whether the last step ended a shortened loop, whose script may rightly fail for that."""
        steps = self.steps
        return bool(steps) and steps[max(steps)].cut_short

    @property
    def not_kept(self) -> list[str]:
        results = (it for it in self.traced if isinstance(it, m.Results))
        return sorted({name for it in results for name in it.not_kept})

    def collect(self, runner: LocalRunner) -> None:
        self.report, self.refusal = runner.report, refusal(runner)
        metrics: dict[str, dict[int, str]] = {}
        for point in runner.records:
            if isinstance(point, MetricPoint) and not point.name.startswith("sys/"):
                metrics.setdefault(point.name, {})[point.step] = repr(point.value)
        self.outputs |= {f"the metric {name}": points for name, points in metrics.items()}
        for results in (it for it in self.traced if isinstance(it, m.Results)):
            for name, checksum in results.checksums.items():
                self.variables.setdefault(name, {})[results.step] = checksum
        if runner.report.phase != "succeeded":
            return
        job = Storage(runner.launch.storage_url).job(runner.launch.job_id)
        for path, artifact in catalog.list_artifacts(job).items():
            self.outputs[f"the file {path}"] = _content(job, artifact)

    def differences(self, other: "Observed") -> list[str]:
        """Among its own outputs. The other may have more, such as a file for each worker."""
        found = [name for name, value in self.outputs.items() if other.outputs.get(name) != value]
        for name, sums in self.variables.items():
            theirs = other.variables.get(name, {})
            if any(theirs.get(step, checksum) != checksum for step, checksum in sums.items()):
                found.append(f"the variable {name}")
        return found


def refusal(runner: LocalRunner) -> str | None:
    lost = (r for r in runner.records if isinstance(r, Event) and r.kind == "worker_lost")
    return next((event.message for event in lost if event.data["cause"] == "refused"), None)


def _content(job: Storage, artifact: catalog.Artifact) -> object:
    """`torch.save` writes other bytes for equal values that share other objects."""
    with job.open(artifact.location) as file:
        if not zipfile.is_zipfile(file):
            return artifact.sha256
    import torch  # only now, as it is slow

    from surefoot.training.nested import checksum

    try:
        data = io.BytesIO(job.read(artifact.location))
        return checksum(torch.load(data, map_location="cpu", weights_only=True))
    except (RuntimeError, pickle.UnpicklingError):  # another kind of zip, or not only plain values
        with zipfile.ZipFile(data) as archive:
            return [(it.filename, it.CRC) for it in archive.infolist()]
