"""One `step.backward`: compute this worker's micro-batches, reduce, and commit with the round."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from surefoot.training import devices
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.comm.rounds import Call, RoundMessage
from surefoot.training.forward.assumptions import Assumptions, WrongAssumption
from surefoot.training.forward.state import ForwardState, needs_rule, without_rule
from surefoot.training.gradients import extras, hooks, tree
from surefoot.training.gradients.divisors import Term, only_term
from surefoot.training.gradients.extras import Extras
from surefoot.training.gradients.noise import NoiseSample, Norms, mean_square
from surefoot.training.gradients.reducers import Reducer
from surefoot.training.gradients.request import BackwardRequest, swap_gradients
from surefoot.training.gradients.results import (
    MicroBatchResult,
    Row,
    loss_in,
    one_pass_suffices,
    read_rows,
    training_means,
)
from surefoot.training.nested import copy_to
from surefoot.training.state.position import CarryKey
from surefoot.training.state.training_state import TrainingState


class NeedsDivisors(Exception):
    """On all workers, in place of a commit: the request must come again, with its `totals`."""

    def __init__(self, one_term: bool) -> None:
        self.one_term = one_term  # so this step was an exception


class NeedsProbe(Exception):
    """Likewise: the forward pass has changed these buffers, about which nothing is known yet."""

    def __init__(self, buffers: list[str]) -> None:
        self.buffers = buffers


@dataclass(frozen=True)
class BackwardResult:
    loss: Tensor
    scalars: dict[str, float]  # the means of all that `loss_fn` returned, "loss" included
    weight: float  # of the whole batch
    hooked: list[tuple[Tensor, Tensor]]  # parameters, with gradients that their hooks must see


@dataclass
class BackwardSummary:
    """What a worker tells the others of its micro-batches."""

    rows: list[Row]
    numbers: list[int]  # of their micro-batches
    unused: str  # a bit mask, in hex, of the parameters that got no bucketed gradient
    double: bool  # the loss is float64
    squared_norms: list[float]  # of each micro-batch's gradient, if the noise was sampled
    unruled: list[str]  # the changed buffers that have no rule
    incomplete: bool  # so the request must come again

    def __post_init__(self) -> None:
        self.rows = [Row(*row) for row in self.rows]


def rows_in(summaries: Iterable[BackwardSummary]) -> list[Row]:
    """In the job's order."""
    rows = {n: row for it in summaries for n, row in zip(it.numbers, it.rows, strict=True)}
    return [rows[number] for number in sorted(rows)]


@dataclass
class _Computed:
    """What this worker's micro-batches have given so far, besides what the reducer holds."""

    grads: list[Tensor | None] = field(default_factory=list)  # in `.grad` while it computes
    results: dict[int, MicroBatchResult | None] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    norms: dict[int, Norms] = field(default_factory=dict)
    squared_norms: list[float] = field(default_factory=list)
    carries: dict[CarryKey, Any] = field(default_factory=dict)
    extras: tree.Partials[Extras] = field(default_factory=lambda: tree.Partials(Extras.__add__))


class Backward:
    """Nothing that the script can see changes before `commit`, so `compute` may be run again."""

    def __init__(
        self,
        request: BackwardRequest,
        state: TrainingState,
        group: WorkerGroup,
        reducer: Reducer,
        assumptions: Assumptions,
    ) -> None:
        on = "" if request.on is None else f" on {request.on!r}"
        self.call = Call(
            f"step.backward number {request.ordinal + 1} of step {state.position.step}{on}, for "
            f"{reducer.layout.description}",
            request.line,
            (request.dataset, request.batch.checksum),
        )
        self._request = request
        self._state = state
        self._group = group
        self._reducer = reducer
        self._assumptions = assumptions
        self._sizes = request.batch.sizes
        self._forward = ForwardState(request.modules, state.position.written)
        self._hooked: set[str] = set()
        # The total weight is known only afterwards, so losses are divided by a guess and the sum
        # is corrected. A close guess keeps float16 in range, and a right one saves a pass.
        self._guess = sum(self._sizes) * state.position.weight_scales.get(request.ordinal, 1.0)
        self._double = False
        self._done = _Computed()
        self._noise: NoiseSample | None = None
        # A scaler sets itself up on first use, which an idle worker needs too.
        if request.scaler is not None:
            request.scaler.scale(torch.zeros((), device=state.device))

    @property
    def carries(self) -> dict[CarryKey, Any]:
        """The next state of each micro-batch that this worker has computed."""
        return self._done.carries

    def compute(self) -> RoundMessage[BackwardSummary]:
        """Leaves the sum over the reducer's group in its buckets."""
        with suppress(WrongAssumption):
            return self._compute()
        self._done = _Computed()
        return self._compute()  # which assumes nothing

    def _compute(self) -> RoundMessage[BackwardSummary]:
        reducer, shares = self._reducer, self._group.shares(len(self._sizes))
        share, parameters = shares[self._group.rank], list(reducer.parameters.values())
        # After a failure, what this worker has computed stays if its new share has that and more.
        if reducer.resumable and set() < self._done.results.keys() < set(share):
            reducer.resume(shares)
        else:
            self._done, self._noise = _Computed([None] * len(parameters)), self._sample_noise()
            reducer.begin(self._noise.observe if self._noise else None, shares)
            self._assumptions.clear()
        numbers = [number for number in share if number not in self._done.results]
        scripts_grads = swap_gradients(parameters, self._done.grads)
        try:
            with (
                self._group.computing(len(numbers), first_of_step=not self._request.ordinal),
                hooks.suspended(reducer.parameters) as self._hooked,
            ):
                self._run_micro_batches(numbers)
            if len(self._sizes) > 1 or self._group.size > 1:
                self._forward.parameters.refuse_other_changes()
            reducer.reduce()
        finally:
            self._done.grads = swap_gradients(parameters, scripts_grads)
        return self._message()

    def _sample_noise(self) -> NoiseSample | None:
        if not self._request.noise_steps or len(self._sizes) < 2:
            return None
        turn = self._state.position.noise.readings
        sample = NoiseSample(self._state.tracked, self._reducer.layout.parameters, turn)
        return sample if sample.ready else None

    def _run_micro_batches(self, numbers: list[int]) -> None:
        done, group, step = self._done, self._group, self._state.position.step
        for number in numbers:
            group.raise_if_outdated()
            if last := number == numbers[-1]:  # its backward pass starts the transfers
                with group.doing("compute"):
                    self._assumptions.check(step)
            assuming = self._assumptions if self._assumptions.allowed(step) and not last else None
            result, more = self._run_micro_batch(number, last, assuming)
            done.results[number] = result
            done.extras.push(number, more)
            if result is not None:
                if self._noise and result.counts:
                    done.norms[number] = self._noise.take()
                if self._request.carry:
                    carry = copy_to(result.carry, self._state.device)
                    done.carries[self._request.carry_key(number)] = carry
        with group.doing("compute"):
            # This waits for a GPU's kernels, which is not time spent in communication.
            done.rows = read_rows([it for _, it in sorted(done.results.items()) if it])
            if self._noise:  # a weight on the GPU may have proved to be 0
                rows = zip(
                    (n for n, it in sorted(done.results.items()) if it), done.rows, strict=True
                )
                norms = [done.norms[number] for number, row in rows if row.loss_weight]
                done.squared_norms = self._noise.squares(norms)

    def _run_micro_batch(
        self, number: int, last: bool, assuming: Assumptions | None
    ) -> tuple[MicroBatchResult | None, Extras]:
        with self._forward.micro_batch():
            returned, terms = self._request.forward(number, self._state, self._group)
            with self._group.doing("compute"), torch.enable_grad():
                result, loss = self._weigh(returned, terms, self._sizes[number], assuming)
                del returned, terms  # they may hold activations that the loss does not need
                unbucketed = self._reducer.add(number, loss, last)
                place = (number, len(self._sizes)) if self._request.in_order else None
                changes = self._forward.take(result.weight, assuming, place) if result else {}
        return result, Extras(unbucketed, changes)

    def _weigh(
        self, returned: Any, terms: list[Term], samples: int, assuming: Assumptions | None
    ) -> tuple[MicroBatchResult | None, Tensor | None]:
        """Checks what `loss_fn` returned. The tensor is the one to call `backward` on."""
        if returned is None:
            return None, None
        request, loss, safe = self._request, loss_in(returned), False
        named = returned if isinstance(returned, Mapping) else {"loss": returned}
        terms = terms if request.totals is None and "weight" not in named else []
        result = MicroBatchResult.of(named, samples, request.carry, "loss_fn", terms)
        if loss is not None and request.divisor_unit and (term := only_term(loss, terms)):
            weight, safe = term.divisor / request.divisor_unit, not term.class_weights
            result = replace(result, in_loss=[term.site], own_loss_weight=weight)
        elif terms:
            result = replace(result, in_loss=[it.site for it in terms if it.mean.requires_grad])
        if isinstance(weight := result.loss_weight, Tensor) and not safe:
            if assuming is not None and loss is not None:
                assuming.add((weight > 0) & (weight < math.inf))
            else:
                result = result.with_weight_checked()
        if loss is None or not result.counts:
            return result, None
        self._double = loss.dtype == torch.float64
        if not loss.requires_grad:
            return result, None
        loss, factor = loss if self._double else loss.float(), weight / self._guess
        loss = loss * (factor.to(loss) if isinstance(factor, Tensor) else factor)
        return result, loss if request.scaler is None else request.scaler.scale(loss)

    def _message(self) -> RoundMessage[BackwardSummary]:
        done, reducer, pieces = self._done, self._reducer, self._done.extras.pieces
        unused = sum(1 << i for i, it in enumerate(reducer.parameters) if it not in reducer.used)
        unruled = sorted({name for _, _, more in pieces for name in without_rule(more.changes)})
        summary = BackwardSummary(
            rows=done.rows,
            numbers=sorted(number for number, it in done.results.items() if it),
            unused=f"{unused:x}",
            double=self._double,
            squared_norms=done.squared_norms,
            unruled=unruled,
            incomplete=reducer.incomplete,
        )
        in_order = self._request.in_order
        reports = {number: in_order.reports[number] for number in done.results} if in_order else {}
        if not (done.carries or reports or any(more for _, _, more in pieces)):
            return RoundMessage(summary)
        plain = [(first, leaves, vars(more)) for first, leaves, more in pieces]
        return RoundMessage(summary, (plain, done.carries, reports))

    def check(self, messages: list[RoundMessage[BackwardSummary]]) -> None:
        """Given those of all workers, before `commit`."""
        summaries = [message.body for message in messages]
        if in_order := self._request.in_order:
            reports = {n: it for m in messages if m.tensors for n, it in m.tensors[2].items()}
            in_order.accept([reports[number] for number in sorted(reports)])
        rows = rows_in(summaries)
        if not one_pass_suffices(rows):
            raise NeedsDivisors(all(row.one_term for row in rows))
        unruled = {name for summary in summaries for name in summary.unruled}
        if len(self._sizes) > 1 and (new := unruled - set(self._state.position.alike)):
            raise NeedsProbe(sorted(new))

    def commit(self, messages: list[RoundMessage[BackwardSummary]]) -> BackwardResult:
        """Add the sum to `.grad`, and set the carried state and what the forward pass changed."""
        position, reducer = self._state.position, self._reducer
        summaries = [message.body for message in messages]
        rows = rows_in(summaries)
        weight = sum(row.loss_weight for row in rows)
        unused = -1
        for summary in summaries:
            unused &= int(summary.unused, 16)
        used = {name for i, name in enumerate(reducer.parameters) if not unused >> i & 1}

        pieces: list[tree.Piece[Extras]] = []
        for plain, carries, _ in (message.tensors for message in messages if message.tensors):
            pieces += [(first, leaves, Extras(**more)) for first, leaves, more in plain]
            position.carry.update(carries)
        total = extras.total(pieces, len(self._sizes))
        agreeing = without_rule(total.changes)
        for name, count in zip(agreeing, devices.read(agreeing.values()), strict=True):
            if count != len(rows):
                raise needs_rule(name)
        with torch.no_grad():
            reducer.scale(total.unbucketed_grads, self._guess / weight if weight else 1.0)
            self._update_noise(summaries, rows, used)
            hooked = reducer.commit(used, total.unbucketed_grads, self._hooked)
        self._forward.commit(total.changes, sum(row.weight for row in rows))
        if weight:  # a power of two, which changes no bit of the result
            exponent = round(math.log2(weight / sum(self._sizes)))
            position.weight_scales[self._request.ordinal] = 2.0**exponent

        scalars = training_means(rows)
        dtype = torch.float64 if any(summary.double for summary in summaries) else torch.float32
        loss = torch.tensor(scalars["loss"], dtype=dtype, device=devices.CPU)
        return BackwardResult(devices.copy(loss, self._state.device), scalars, weight, hooked)

    def _update_noise(
        self, summaries: list[BackwardSummary], rows: list[Row], used: set[str]
    ) -> None:
        sample, weights = self._noise, [row.loss_weight for row in rows if row.loss_weight]
        if sample is None or len(weights) < 2:
            return
        for name in used:
            sample.observe(name, self._reducer.buckets.slot(name))
        squares = [square for summary in summaries for square in summary.squared_norms]
        scaler, position = self._request.scaler, self._state.position
        unit = 1.0 if scaler is None else scaler.get_scale() ** 2 or math.nan
        mean = mean_square(squares, weights, self._guess) / unit
        total = sample.squares([sample.take()])[0] / unit
        position.noise = position.noise.after(
            mean, total, len(weights), sum(self._sizes), self._request.noise_steps
        )
