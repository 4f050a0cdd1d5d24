"""One `step.backward`: compute this worker's micro-batches, reduce, and commit once all agree."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from surefoot.training import devices
from surefoot.training.comm.group import RoundMessage, WorkerGroup
from surefoot.training.data.batching import Batch
from surefoot.training.data.seeding import derive, reseed
from surefoot.training.errors import TrainingError
from surefoot.training.gradients import tree
from surefoot.training.gradients.assumptions import Assumptions, WrongAssumption
from surefoot.training.gradients.buffers import Buffers
from surefoot.training.gradients.noise import Norms, Reading, weighted_mean
from surefoot.training.gradients.reducers import Reducer
from surefoot.training.gradients.results import MicroBatchResult, Row, means, read_rows, scalar
from surefoot.training.nested import copy_to
from surefoot.training.state.training_state import TrainingState

# Besides the buckets, a micro-batch gives unbucketed gradients, buffer sums and buffer values.
Extras = list[dict[str, Tensor]]


def _add_extras(left: Extras, right: Extras) -> Extras:
    return [
        tree.add_named(left[0], right[0]),
        tree.add_named(left[1], right[1]),
        right[2] | left[2],
    ]


def _swap_gradients(
    parameters: Collection[Tensor], new: list[Tensor | None]
) -> list[Tensor | None]:
    old = [parameter.grad for parameter in parameters]
    for parameter, gradient in zip(parameters, new, strict=True):
        parameter.grad = gradient
    return old


@dataclass
class _Done:
    """What this worker's micro-batches have given so far, besides what the reducer holds."""

    unbucketed: list[Tensor | None] = field(default_factory=list)  # in `.grad` while it works
    outcomes: dict[int, MicroBatchResult | None] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    norms: dict[int, Norms] = field(default_factory=dict)
    squares: list[float] = field(default_factory=list)
    carries: dict[tuple[int, int, int], Any] = field(default_factory=dict)
    extras: tree.Partials[Extras] = field(default_factory=lambda: tree.Partials(_add_extras))


@dataclass
class Backward:
    """Nothing that the script can see changes before `commit`, so `work` may be run again."""

    state: TrainingState
    group: WorkerGroup
    reducer: Reducer
    batch: Batch
    seed: int
    ordinal: int  # which `backward` of the step this is
    loss_fn: Callable[..., Any]
    carry: bool
    scaler: Any
    assumptions: Assumptions
    noise_steps: int  # the unscaled steps that a reading of the noise stands for; 0 to take none

    def __post_init__(self) -> None:
        self._buffers = Buffers(self.state.tracked.buffers)
        # The total weight is known only afterwards, so losses are divided by a guess and the sum
        # is corrected. A close guess keeps float16 in range, and a right one saves a pass.
        scale = self.state.position.weight_scales.get(self.ordinal, 1.0)
        self._guess = sum(self.batch.sizes) * scale
        self._double = False
        self._done = _Done()
        # A scaler sets itself up on first use, which an idle worker needs too.
        if self.scaler is not None:
            self.scaler.scale(torch.zeros((), device=self.state.device))

    def _new_reading(self) -> Reading | None:
        if not self.noise_steps or len(self.batch.sizes) < 2:
            return None
        turn = self.state.position.noise.readings
        reading = Reading(self.state.tracked, self.reducer.layout.parameters, turn)
        return reading if reading.ready else None

    def work(self) -> RoundMessage:
        with suppress(WrongAssumption):
            return self._work()
        self._done = _Done()
        return self._work()  # which assumes nothing

    def _work(self) -> RoundMessage:
        shares = self.group.shares(len(self.batch.sizes))
        share, parameters = shares[self.group.rank], self.reducer.parameters.values()
        # After a failure, what this worker has computed stays if its new share has that and more.
        if self.reducer.resumable and set() < self._done.outcomes.keys() < set(share):
            self.reducer.resume()
        else:
            self._done, self._reading = _Done([None] * len(parameters)), self._new_reading()
            self.reducer.begin(self._reading.see if self._reading else None)
            self.assumptions.clear()
        held = _swap_gradients(parameters, self._done.unbucketed)
        try:
            computed = self._compute([n for n in share if n not in self._done.outcomes])
            self.reducer.reduce(shares)
        finally:
            self._done.unbucketed = _swap_gradients(parameters, held)
        return self._note(computed)

    def _compute(self, numbers: list[int]) -> tuple[float, int]:
        """Returns the seconds that these micro-batches took, and how many they are."""
        done, progress, step = self._done, self.group.progress, self.state.position.step
        started = progress.spent("data", "compute")
        for number in numbers:
            self.group.check()
            if last := number == numbers[-1]:  # its backward pass starts the transfers
                with progress.doing("compute"):
                    self.assumptions.check(step)
            assuming = self.assumptions if self.assumptions.allowed(step) and not last else None
            outcome, more = self._micro_batch(number, last, assuming)
            done.outcomes[number] = outcome
            done.extras.push(number, more)
            if outcome is not None:
                if self._reading and outcome.counts:
                    done.norms[number] = self._reading.take()
                if self.carry:
                    carry = copy_to(outcome.carry, self.state.device)
                    done.carries[self._carry_key(number)] = carry
        with progress.doing("compute"):
            # This waits for a GPU's kernels, which is not time spent in communication.
            done.rows = read_rows([it for _, it in sorted(done.outcomes.items()) if it])
            if self._reading:
                done.squares = self._reading.squares([it for _, it in sorted(done.norms.items())])
        spent = progress.spent("data", "compute") - started
        progress.computing += spent
        progress.computed += 0 if self.ordinal else len(numbers)
        return round(spent, 6), len(numbers)

    def _note(self, computed: tuple[float, int]) -> RoundMessage:
        done, used = self._done, self.reducer.used
        unused = sum(1 << i for i, name in enumerate(self.reducer.parameters) if name not in used)
        facts = {"rows": done.rows, "unused": f"{unused:x}", "double": self._double}
        facts |= {"squares": done.squares, "computed": computed}
        pieces = done.extras.pieces
        wanted = done.carries or any(any(value) for _, _, value in pieces)
        return RoundMessage(facts, (pieces, done.carries) if wanted else None)

    def _carry_key(self, number: int) -> tuple[int, int, int]:
        return self.ordinal, number, self.batch.sizes[number]

    def _micro_batch(
        self, number: int, last: bool, assuming: Assumptions | None
    ) -> tuple[MicroBatchResult | None, Extras]:
        device, position = self.state.device, self.state.position
        with self.group.progress.doing("data"):
            arguments = [copy_to(self.batch.micro_batch(number), device)]
            if self.carry:
                arguments.append(copy_to(position.carry.get(self._carry_key(number)), device))
        with self.group.progress.doing("compute"), torch.enable_grad():
            try:
                reseed(derive(self.seed, "loss", position.step, self.ordinal, number))
                samples = self.batch.sizes[number]
                outcome, loss = self._read(self.loss_fn(*arguments), samples, assuming)
                unbucketed = self.reducer.add(number, loss, last)
            except BaseException:
                self._buffers.undo()
                raise
            if outcome is None or not outcome.counts:
                self._buffers.undo()
                return outcome, [unbucketed, {}, {}]
            return outcome, [unbucketed, *self._buffers.take(outcome.weight, assuming)]

    def _read(
        self, result: Any, samples: int, assuming: Assumptions | None
    ) -> tuple[MicroBatchResult | None, Tensor | None]:
        """The outcome, and what to call `backward` on."""
        if result is None:
            return None, None
        named = result if isinstance(result, Mapping) else {"loss": result}
        loss = named.get("loss")
        has_loss = isinstance(loss, Tensor) and loss.numel() == 1
        if not has_loss and scalar("weight", named.get("weight", samples)):
            got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TrainingError(
                "loss_fn must return the micro-batch's mean loss as a tensor of one element, or a "
                f'dict with that under "loss", or None; its loss was of {got}.'
            )
        outcome = MicroBatchResult.of(named, samples, self.carry, "loss_fn")
        if assuming is not None and has_loss and isinstance(outcome.weight, Tensor):
            assuming.add((outcome.weight > 0) & (outcome.weight < math.inf))
        else:
            outcome = outcome.with_weight_checked()
        if not outcome.counts:
            return outcome, None
        assert isinstance(loss, Tensor)
        self._double = loss.dtype == torch.float64
        if not loss.requires_grad:
            return outcome, None
        loss, factor = loss if self._double else loss.float(), outcome.weight / self._guess
        loss = loss * (factor.to(loss) if isinstance(factor, Tensor) else factor)
        return outcome, loss if self.scaler is None else self.scaler.scale(loss)

    def commit(self, notes: list[RoundMessage]) -> tuple[Tensor, dict[str, float], float]:
        """Returns the mean loss, the means of all scalars, and the total weight."""
        position = self.state.position
        rows = [row for note in notes for row in note.facts["rows"]]
        weight = sum(weight for weight, _ in rows)
        unused = -1
        for note in notes:
            unused &= int(note.facts["unused"], 16)
        used = {name for i, name in enumerate(self.reducer.parameters) if not unused >> i & 1}

        pieces: list[tree.Piece[Extras]] = []
        for note in notes:
            if note.payload is not None:
                pieces += note.payload[0]
                position.carry.update(note.payload[1])
        unbucketed, sums, firsts = tree.total(self._cover(pieces), _add_extras)
        with torch.no_grad():
            self.reducer.scale(unbucketed, self._guess / weight if weight else 1.0)
            self._learn_noise(notes, rows, used)
            self.reducer.commit(used, unbucketed)
        self._buffers.commit(sums, firsts, weight)
        if weight:  # a power of two, which changes no bit of the result
            exponent = round(math.log2(weight / sum(self.batch.sizes)))
            position.weight_scales[self.ordinal] = 2.0**exponent

        scalars = means(rows)
        dtype = torch.float64 if any(note.facts["double"] for note in notes) else torch.float32
        loss = torch.tensor(scalars.get("loss", math.nan), dtype=dtype, device=devices.CPU)
        return devices.copy(loss, self.state.device), scalars, weight

    def _learn_noise(self, notes: list[RoundMessage], rows: list[Row], used: set[str]) -> None:
        reading, weights = self._reading, [weight for weight, _ in rows if weight]
        if reading is None or len(weights) < 2:
            return
        for name in used:
            reading.see(name, self.reducer.scratch.slot(name))
        squares = [square for note in notes for square in note.facts["squares"]]
        unit = 1.0 if self.scaler is None else self.scaler.get_scale() ** 2 or math.nan
        mean = weighted_mean(squares, weights, self._guess) / unit
        total = reading.squares([reading.take()])[0] / unit
        position, samples = self.state.position, sum(self.batch.sizes)
        position.noise = position.noise.after(mean, total, len(weights), samples, self.noise_steps)

    def _cover(self, pieces: list[tree.Piece[Extras]]) -> list[tree.Piece[Extras]]:
        """Put in empty leaves for the workers that had nothing to send."""
        covered: list[tree.Piece[Extras]] = []
        leaf = 0
        for piece in pieces:
            covered += [(empty, 1, [{}, {}, {}]) for empty in range(leaf, piece[0])]
            covered.append(piece)
            leaf = piece[0] + piece[1]
        end = len(self.batch.sizes) if pieces else 1
        return covered + [(empty, 1, [{}, {}, {}]) for empty in range(leaf, end)]


class LocalBackward(Backward):
    """For the periodic methods: gradients and buffers stay on their worker. Carried state moves."""

    def _new_reading(self) -> None:
        return None

    def work(self) -> RoundMessage:
        self._own = super().work()
        carries = self._own.payload and self._own.payload[1]
        return RoundMessage(dict(self._own.facts), carries or None)

    def commit(self, notes: list[RoundMessage]) -> tuple[Tensor, dict[str, float], float]:
        for note in notes:
            self.state.position.carry.update(note.payload or {})
        loss, scalars, weight = super().commit([self._own])
        if not weight:  # a short batch had nothing for this replica
            scalars = means(row for note in notes for row in note.facts["rows"])
            loss.fill_(scalars.pop("loss", math.nan))
        return loss, scalars, weight
