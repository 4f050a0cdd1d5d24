"""Compares two runs of a user's script: undisturbed, and with every loop of it disturbed."""

import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from surefoot.checkpoints import catalog
from surefoot.client.packing import LOCAL_LIMITS, pack
from surefoot.gpus import UnusableGpu
from surefoot.jobs.spec import CheckpointPolicy, JobSpec, Workers
from surefoot.local_runner.observed import Observed, refusal
from surefoot.local_runner.runner import FINAL, LocalRunner
from surefoot.protocol.reports import Launch
from surefoot.storage import Storage

MOST_STEPS = 400
_ADVICE = (
    "Something that the script depends on is not restored for a worker that joins or resumes. Keep "
    "it in run.state, give it to run.track, or compute it with run.once."
)


class Upset(Enum):
    JOIN = "adding a worker", "a second worker joined"
    KILL = "killing the first worker", "the first worker was killed"
    PAUSE = "stopping, and resuming from the checkpoint", "the job was resumed"


Plan = dict[int, Upset]  # by the step that each comes before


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
        "shard": None,
        "memory_limit": None,
        "checkpoint": CheckpointPolicy(every=None),
        "resources": spec.resources.model_copy(update={"gpu": gpus}),
    }
    with tempfile.TemporaryDirectory(prefix="surefoot-verify-") as folder:
        runs = _Runs(spec.model_copy(update=changes), code, folder, say)
        say("Running every loop, shortened, on one worker.")
        calm = runs.run("calm", {})
        steps = calm.steps
        if calm.report.phase == "failed" and not (len(steps) >= 4 and calm.after_a_loop):
            return Verdict(False, f"The script failed by itself.\n{calm.report.error}")
        if len(steps) < 4:
            return Verdict(False, f"The script ran {len(steps)} steps; it takes 4 to verify it.")
        say("Running them again.")
        upset = runs.run("upset", plan := _plan(calm))
        if problem := _problem_in_steps(calm, upset, plan):
            return Verdict(False, problem)
        unrepeatable: list[str] = []
        if differing := calm.differences(upset):
            say("Running them once more, to see what differs from any run to the next.")
            unrepeatable = calm.differences(runs.run("again", plan, only_wait=True))
        if wrong := [name for name in differing if name not in unrepeatable]:
            found = f"The weights are the same when the script is disturbed, but not {_few(wrong)}."
            return Verdict(False, f"{found} {_ADVICE}")
        say("Running them on two workers from the start.")
        pair = runs.run("pair", {}, workers=2)
        if problem := _problem_in_steps(calm, pair, {0: Upset.JOIN}):
            return Verdict(False, problem)
        if lost := calm.not_kept or upset.not_kept or pair.not_kept:
            return Verdict(False, f"The script wrote {_few(lost)}, which the job did not keep.")
        return Verdict(True, _summary(calm, unrepeatable))


def _usable_gpus(wanted: int | None) -> int:
    if wanted == 0:
        return 0
    from surefoot.training import devices  # it loads torch

    return int(devices.local_device(wanted) != devices.CPU)


class _Runs:
    def __init__(self, spec: JobSpec, code: Path, folder: str, say: Callable[[str], None]) -> None:
        self._spec, self._code, self._folder, self._say = spec, code, folder, say
        self._seconds: dict[int, float] = {}  # that each upset took

    def run(self, name: str, plan: Plan, only_wait: bool = False, workers: int = 1) -> Observed:
        """With `only_wait` it is not disturbed, but takes as long, which a script's timers see."""
        with Storage(self._folder).job(name).create(catalog.CODE) as archive:
            pack(self._code, self._spec.command, archive, LOCAL_LIMITS)
        secrets = {secret: os.environ[secret] for secret in self._spec.secrets}
        stops, seen = (*sorted(plan), MOST_STEPS), Observed()
        spec = self._spec.model_copy(update={"workers": Workers(min=workers, max=2)})
        launch = Launch(name, 1, spec, self._folder, "~/.cache/surefoot", secrets, {}, stops)
        with LocalRunner(launch, workers, seen.attempt) as runner:
            for step in stops:
                started = time.monotonic()
                report = runner.run_to(step, unless=lambda _: bool(refusal(runner)))
                if report.phase in FINAL or refusal(runner) or step == MOST_STEPS:
                    break
                if only_wait:
                    _wait(runner, self._seconds.get(step, 0))
                else:
                    self._disturb(runner, step, plan[step])
                    self._seconds[step] = time.monotonic() - started
            seen.collect(runner)
        return seen

    def _disturb(self, runner: LocalRunner, step: int, upset: Upset) -> None:
        self._say(f"  Before step {step}: {upset.value[0]}.")
        if upset is Upset.JOIN:
            runner.resize(2)
        elif upset is Upset.KILL:
            runner.kill(runner.report.workers[0])
        elif runner.stop().phase == "stopped":
            runner.resume(1)


def _wait(runner: LocalRunner, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    runner.until(lambda _: time.monotonic() >= deadline)


def _plan(calm: Observed) -> Plan:
    """Each loop's first run gets all upsets, and its second and its last a pause."""
    loops = defaultdict[str, defaultdict[int, list[int]]](lambda: defaultdict(list))
    for finished, trace in sorted(calm.steps.items()):
        if finished > 1:  # nothing can be lost before the first step
            loops[trace.site][trace.call].append(finished - 1)
    plan: Plan = {}
    for runs in (list(it.values()) for it in loops.values()):
        steps = runs.pop(0)
        while len(steps) < len(Upset) and runs:
            steps += runs.pop(0)
        chosen = [steps[len(steps) * n // 8] for n in (3, 5, 7)] if len(steps) > 3 else steps
        plan |= zip(chosen[::-1], reversed(Upset), strict=False)
        plan |= {run[len(run) // 2]: Upset.PAUSE for run in runs[:1] + runs[-1:]}
    return plan


def _problem_in_steps(calm: Observed, upset: Observed, plan: Plan) -> str | None:
    calm_steps, upset_steps = calm.steps, upset.steps
    for steps in sorted(calm_steps.keys() & upset_steps.keys()):
        ours, theirs = calm_steps[steps].checksums, upset_steps[steps].checksums
        if names := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            before = [plan[step] for step in sorted(plan) if step < steps]
            found = f"{names[0]} is the first tensor that differs, in step {steps - 1}"
            if not before:
                return (
                    f"{found}, before anything was disturbed. The script does not repeat itself: "
                    "look for the clock, process ids, or a generator without a seed."
                )
            settings = [name for name in names if ".param_groups." in name]
            also = f" {settings[0]} differs too." if settings else ""
            where = f"of the loop at {calm_steps[steps].line}"
            return f"{found} {where}, after {before[-1].value[1]}.{also} {_ADVICE}"
    failed = upset.report.phase == "failed"
    if upset.refusal or (failed and (calm.report.phase != "failed" or not upset.after_a_loop)):
        return f"The script failed only when disturbed.\n{upset.refusal or upset.report.error}"
    if calm_steps.keys() != upset_steps.keys():
        counts = f"{max(calm_steps)} steps undisturbed, but {max(upset_steps)} when disturbed"
        return f"The script ran {counts}. {upset.report.error or _ADVICE}"
    return None


def _few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _summary(calm: Observed, unrepeatable: list[str]) -> str:
    steps = calm.steps
    loops, last = len({trace.site for trace in steps.values()}), steps[max(steps)]
    outputs = len(calm.outputs) + len(calm.variables) - len(unrepeatable)
    unchecked = [
        "what first matters later in a loop than its shortened run",
        "what is only printed",
    ]
    if unrepeatable:
        unchecked.append(f"{_few(unrepeatable)}, which no two runs have alike")
    if calm.report.phase == "failed":
        why = f"it fails there when its loops are shortened, with {calm.report.reason}"
        unchecked.append(f"the script after the loop at {last.line}, and its files, as {why}")
    elif calm.report.phase != "succeeded":
        unchecked.append(f"the script after step {MOST_STEPS}, and its files")
    return (
        f"All {len(last.checksums)} tensors and settings are identical, bit for bit, after each of "
        f"{len(steps)} steps in {loops} loop{'s' * (loops > 1)}, through resizes, kills and "
        f"resumes. So are {outputs} metrics, files and variables.\nNot checked:"
        + "".join(f"\n- {it}" for it in unchecked)
    )
