"""Finds out, before a step, whether it matters how its batch is cut.

It also finds what the forward pass changes, and leaves all as it was.
"""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from surefoot.training.comm.group import WorkerGroup
from surefoot.training.comm.rounds import RoundMessage
from surefoot.training.errors import TrainingError
from surefoot.training.forward.side_effects import SideEffects
from surefoot.training.gradients import hooks
from surefoot.training.gradients.request import BackwardRequest, leaving_no_trace
from surefoot.training.gradients.results import loss_in
from surefoot.training.losses import trial
from surefoot.training.losses.passes import Inconclusive, Passes
from surefoot.training.losses.plan import Plan
from surefoot.training.losses.trial import Finding, Trial
from surefoot.training.state.training_state import TrainingState

_TRIALS = 4
_LARGE = 0.05  # a smaller error counts only if most trials have one
_AS_MEANT = "If you mean a loss for each micro-batch, pass per_micro_batch=True to step.backward."


@dataclass
class Report:
    findings: list[tuple[int, dict[str, Any]]]  # by trial, the fields of its `Finding`
    written: list[str]  # parameters
    compiled: bool  # the cross-entropy is out of sight in a real step


@dataclass
class Probe:
    request: BackwardRequest
    state: TrainingState
    group: WorkerGroup
    harmless: set[str] = field(default_factory=set)  # variables that the function may change

    def compute(self) -> RoundMessage[Report]:
        request, state = self.request, self.state
        name = "encode" if request.encode else "loss_fn"
        numbers = range(min(_TRIALS, len(request.batch.sizes)))[self.group.rank :: self.group.size]
        effects = SideEffects(name, request.function)
        with (
            leaving_no_trace(request, state) as forward_state,
            hooks.suspended(state.tracked.parameters),
            warnings.catch_warnings(action="ignore"),
        ):
            passes = Passes(request, state, self.group, forward_state)

            def trials() -> list[tuple[int, Finding]]:
                return [(number, self._try(passes, number)) for number in numbers]

            def again() -> int:
                before = passes.calls
                trials()
                return passes.calls - before

            findings = trials()
            if collector := effects.collector(request.modules, None, again, self.harmless):
                raise TrainingError(
                    f"{name} adds to {collector}, but each worker calls it only for its own "
                    "micro-batches, and for some more than once. Return a mean from loss_fn, and "
                    "take it from step.metrics; or update a torchmetrics metric, or a buffer that "
                    "has a rule from run.merge. Count steps in the step's body, and get "
                    "predictions from run.predict."
                )
            compiled = any(it.by_divisors is not None for _, it in findings) and self._hides_terms(
                passes
            )
            written = forward_state.parameters.written
        return RoundMessage(Report([(n, vars(it)) for n, it in findings], written, compiled))

    def _try(self, passes: Passes, number: int) -> Finding:
        self.group.raise_if_outdated()
        request, sizes = self.request, self.request.batch.sizes
        first = number * len(sizes) // min(_TRIALS, len(sizes))
        second = request.batch.partner(first)
        judge_loss, finding = request.cut and not request.per_micro_batch, None
        ways = trial.cuts(sizes, first, second) if len(sizes) > 1 else []
        # A stream's loader process has padded each micro-batch, so its own halves come last.
        failure = ""
        for one, other in ways + trial.cuts(sizes, first, first) * (first != second):
            try:
                found = Trial(passes, one, other).run(judge_loss)
            except Inconclusive as why:
                failure = str(why) if judge_loss else ""
                continue
            finding = replace(found, alike=(finding or found).alike)
            if found.by_samples is not None or not judge_loss:
                break
        if finding is None:  # this may still show which parameters the forward pass writes
            try:
                passes.run([(first, range(sizes[first]))])
            except Inconclusive:
                failure = ""  # the step itself is about to fail
        return finding or Finding(failure=failure)

    def _hides_terms(self, passes: Passes) -> bool:
        seen = replace(self.request, divisor_unit=1.0, totals=None)
        with passes.forward_state.micro_batch():
            returned, terms = seen.forward(0, self.state, self.group)
        return returned is not None and not terms and _holds_compiled(loss_in(returned))

    def conclude(self, reports: list[Report], plan: Plan) -> str | None:
        """On every worker alike. Returns the function's error, if that has hidden the answer."""
        position = self.state.position
        by_trial = {number: it for report in reports for number, it in report.findings}
        findings = [Finding(**by_trial[number]) for number in sorted(by_trial)]
        position.written = sorted({*position.written, *(n for r in reports for n in r.written)})
        verdicts = [verdict for finding in findings for verdict in finding.alike.items()]
        unlike = {name for name, alike in verdicts if not alike}
        position.alike = sorted({*position.alike, *dict(verdicts)} - unlike)
        judged = [it for it in findings if it.by_samples is not None]
        if not judged:
            return next((it.failure for it in findings if it.failure), None)
        compiled = any(report.compiled for report in reports)
        by_samples = [it.by_samples or 0.0 for it in judged]
        by_divisors = [
            (it.by_samples if it.by_divisors is None else it.by_divisors) or 0.0 for it in judged
        ]
        if any(it.prefers_samples for it in judged) and not _is_wrong(by_samples):
            plan.by_divisor = False
        elif _is_wrong(by_samples) and not _is_wrong(by_divisors):
            plan.by_divisor = True
        if _is_wrong(errors := by_divisors if plan.by_divisor and not compiled else by_samples):
            raise self._refusal(errors, judged, hidden=compiled and not _is_wrong(by_divisors))
        plan.unit = plan.unit or next((it.unit for it in judged if it.unit), 1.0)
        plan.two_passes |= any(it.needs_two_passes for it in judged)
        plan.two_passes &= plan.by_divisor
        return None

    def _refusal(self, errors: list[float], judged: list[Finding], hidden: bool) -> TrainingError:
        request, worst = self.request, max(errors)
        by = f"by {worst:.0%}" if 0.01 <= worst <= 1 else "slightly" if worst < 1 else "wholly"
        start = (
            f"The loss at {request.line} depends on how the batch is cut into micro-batches: "
            f"another cut of the same samples changed its gradient {by}."
        )
        if request.encode is not None:
            return TrainingError(
                f"{start} encode must treat each sample by itself. Move what compares samples into "
                f"loss_fn, which gets the whole batch. {_AS_MEANT}"
            )
        if hidden:
            start += " torch.compile hides what its cross-entropy divides by."
        if all(it.is_sum for it in judged):
            start += (
                " It is a sum over the samples: return their mean, times batch_size if you like."
            )
        return TrainingError(
            f"{start} For a mean over tokens or a mask, return what it divides by: "
            '{"loss": loss, "weight": mask.sum()}. For a loss that compares samples, or has '
            f"several such means, use step.backward(loss_fn, encode=encode). {_AS_MEANT}"
        )


def _holds_compiled(loss: Tensor | None) -> bool:
    waiting, seen = [None if loss is None else loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if node.name().startswith("CompiledFunction"):
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


def _is_wrong(errors: list[float]) -> bool:
    return max(errors) > _LARGE or sum(map(bool, errors)) >= max(2, 0.75 * len(errors))
