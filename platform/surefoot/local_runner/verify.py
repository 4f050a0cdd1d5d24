"""Compares two runs of a user's script: undisturbed, and through a join, a kill and a resume."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from surefoot.checkpoints import catalog
from surefoot.client.packing import LOCAL_LIMITS, pack
from surefoot.gpus import UnusableGpu
from surefoot.jobs.spec import CheckpointPolicy, JobSpec, Workers
from surefoot.local_runner.runner import FINAL, LocalAttempt, LocalRunner
from surefoot.protocol.reports import Event, Launch, Report
from surefoot.storage import Storage

STEPS = 16  # four shortened epochs
_ADVICE = (
    "Something that training depends on is not restored for a worker that joins or resumes. Keep "
    "plain values, such as a rate or a counter, in run.state, and give schedulers, scalers and "
    "averages to run.track."
)

Traces = dict[int, dict[str, int]]


@dataclass(frozen=True)
class Verdict:
    same: bool
    explanation: str


def verify(spec: JobSpec, code: Path, say: Callable[[str], None]) -> Verdict:
    if spec.sync.periodic:
        return Verdict(
            False,
            f"With sync: {spec.sync.method} the result depends on the pool by design. To check "
            "the script itself, add --set sync=allreduce.",
        )
    try:
        gpus = _usable_gpus(spec.resources.gpu)
    except UnusableGpu as error:
        return Verdict(False, str(error))
    changes = {
        "exact": True,
        "compress": None,
        "workers": Workers(min=1, max=2),
        "checkpoint": CheckpointPolicy(every=None),
        "resources": spec.resources.model_copy(update={"gpu": gpus}),
    }
    with tempfile.TemporaryDirectory(prefix="surefoot-verify-") as folder:

        def launch(name: str, breakpoints: tuple[int, ...]) -> Launch:
            with Storage(folder).job(name).create(catalog.CODE) as archive:
                pack(code, spec.command, archive, LOCAL_LIMITS)
            secrets = {name: os.environ[name] for name in spec.secrets}
            shortened = spec.model_copy(update=changes)
            return Launch(name, 1, shortened, folder, "~/.cache/surefoot", secrets, {}, breakpoints)

        say("Running a few shortened epochs on one worker.")
        calm: Traces = {}
        with LocalRunner(launch("calm", (STEPS,)), 1, partial(_Traced, calm)) as runner:
            if (report := runner.run_to(STEPS)).phase == "failed":
                return Verdict(False, f"The script failed by itself.\n{report.error}")
        if len(calm) < 4:
            return Verdict(False, f"The script ran {len(calm)} steps; it takes 4 to verify it.")

        last = max(calm)
        grow, kill, pause = last * 3 // 8, last * 5 // 8, last * 7 // 8
        upset: Traces = {}
        stops = (grow, kill, pause, STEPS)
        with LocalRunner(launch("upset", stops), 1, partial(_Traced, upset)) as runner:
            _disturb(runner, say)
            return _compare(calm, upset, runner, dict(zip(stops, _UPSETS, strict=False)))


def _usable_gpus(wanted: int | None) -> int:
    if wanted == 0:
        return 0
    from surefoot.training import devices  # it loads torch

    return int(devices.local_device(wanted) != devices.CPU)


_UPSETS = ("a second worker joined", "the first worker was killed", "the job was resumed")


class _Traced(LocalAttempt):
    def __init__(self, traces: Traces, launch: Launch) -> None:
        super().__init__(launch, verifying=True)
        self.supervisor.traces = traces


def _disturb(runner: LocalRunner, say: Callable[[str], None]) -> None:
    def refused(report: Report) -> bool:
        return _refusal(runner) is not None

    def pause_and_resume() -> None:
        if runner.stop().phase == "stopped":
            runner.resume(1)

    grow, kill, pause, end = runner.launch.breakpoints
    acts: list[tuple[int, str, Callable[[], object]]] = [
        (grow, "adding a worker", lambda: runner.resize(2)),
        (kill, "killing the first worker", lambda: runner.kill(runner.report.workers[0])),
        (pause, "stopping, and resuming from the checkpoint", pause_and_resume),
    ]
    say("Running them again.")
    for step, doing, act in acts:
        if runner.run_to(step, unless=refused).phase in FINAL or refused(runner.report):
            return
        say(f"  Before step {step}: {doing}.")
        act()
    runner.run_to(end, unless=refused)


def _refusal(runner: LocalRunner) -> str | None:
    lost = (r for r in runner.records if isinstance(r, Event) and r.kind == "worker_lost")
    return next((event.message for event in lost if event.data["cause"] == "refused"), None)


def _compare(calm: Traces, upset: Traces, runner: LocalRunner, upsets: dict[int, str]) -> Verdict:
    for steps in sorted(calm.keys() & upset.keys()):
        ours, theirs = calm[steps], upset[steps]
        if names := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            before = [what for step, what in upsets.items() if step < steps]
            found = f"{names[0]} is the first tensor that differs, in step {steps - 1}"
            if not before:
                return Verdict(
                    False,
                    f"{found}, before anything was disturbed. The script does not repeat itself: "
                    "look for the clock, process ids, or generators that surefoot.init does not "
                    "seed.",
                )
            settings = [name for name in names if ".param_groups." in name]
            also = f" {settings[0]} differs too." if settings else ""
            return Verdict(False, f"{found}, after {before[-1]}.{also} {_ADVICE}")
    if runner.report.phase == "failed" or _refusal(runner):
        problem = _refusal(runner) or runner.report.error
        return Verdict(False, f"The script failed only when disturbed.\n{problem}\n{_ADVICE}")
    if calm.keys() != upset.keys():
        counts = f"{max(calm)} steps undisturbed, but {max(upset)} when disturbed"
        return Verdict(False, f"The script ran {counts}. {_ADVICE}")
    return Verdict(
        True,
        f"All {len(calm[max(calm)])} tensors and settings are identical, bit for bit, after each "
        f"of {len(calm)} steps, through a resize, a kill and a resume.",
    )
