"""Workers lease whole steps, train on their own replicas, and push to a centre now and then.

A push and its pull travel while the worker trains on. Workers meet only as a loop begins or ends,
and as the members change.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from statistics import fmean

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from surefoot.checkpoints.codec import pack, unpack
from surefoot.protocol.centre import Open
from surefoot.protocol.ledger import Push, Pushed, Standing
from surefoot.training.asynchronous.centre import Centre, LocalCentre
from surefoot.training.asynchronous.leases import Leases
from surefoot.training.asynchronous.replica import Replica
from surefoot.training.asynchronous.schedules import Schedules
from surefoot.training.asynchronous.store import Contents, Pulled
from surefoot.training.comm.rounds import Call, RoundMessage
from surefoot.training.errors import TrainingError
from surefoot.training.forward.assumptions import Assumptions
from surefoot.training.gradients.backward import Backward, BackwardResult
from surefoot.training.gradients.reducer_cache import ReducerCache
from surefoot.training.gradients.request import BackwardRequest
from surefoot.training.strategies.base import Strategy

_FINDINGS = "plans", "written", "alike"  # the probe's, in the position


@dataclass
class _Arrival:
    meetings: int


@dataclass(eq=False)
class Asynchronous(Strategy):
    def __post_init__(self) -> None:
        self.centre: Centre = LocalCentre(self.config.sync)  # a worker puts the job's in its place
        self.step_group = self.group.alone()
        self._reducers = ReducerCache(self.step_group, exact=False)
        self._assumptions = Assumptions()
        self._met = 0  # of the centre's `meetings`
        self._open = False

    def backward(self, request: BackwardRequest) -> BackwardResult:
        request = replace(request, noise_steps=0)
        reducer = self._reducers.get(self.state.tracked)
        backward = Backward(request, self.state, self.step_group, reducer, self._assumptions)
        messages = self.script.run_in_step(backward.call, backward.compute)
        backward.check(messages)
        return backward.commit(messages)

    def replicated_weights(self) -> Iterable[tuple[str, Tensor]]:
        return self.state.tracked.weights()  # they are compared only where workers have met

    def global_model(self) -> AbstractContextManager[object]:
        return nullcontext()  # likewise

    def begin_loop(self) -> None:
        self._reducers.clear()

    def before_step(self) -> None:
        pass

    def open(self, length: int | None, move_to: Callable[[int], None]) -> None:
        """Each worker by itself. `move_to` sets the position, by the steps that are done."""
        position, centre = self.state.position, self.centre
        self._replica = Replica(self.state, self.config.sync, self.group.compress)
        self._schedules, self._move_to = Schedules(self.state), move_to
        self.leases = Leases(centre, self.config.sync)
        self.standing = Standing(position.pushes, position.done, self._schedules.counts(), length)
        if self.standing.steps != position.loop_steps:  # the checkpoint is of another method
            self.standing = replace(self.standing, done=[[0, position.loop_steps]])
        self._pushing: Future[tuple[Pushed, Pulled]] | None = None
        self._steps: list[tuple[int, int]] = []  # not pushed yet, each with the pushes it has seen
        self._on_their_way = 0  # steps
        self._pulled, self._last_step, self._orders = position.pushes, -1, dict[int, int]()
        sizes = {name: it.nbytes for name, it in self._replica.tensors.items()}
        first_step = position.step - position.loop_steps
        centre.open(Open(position.call, first_step, sizes, self.standing), self._replica.as_centre)
        self._open = True

    @property
    def steps_done(self) -> int:
        """By the job, as far as this worker knows, with its own that are not pushed yet."""
        return self.standing.steps + self._on_their_way + len(self._steps)

    def leased_steps(self) -> Iterator[int]:
        """Until this worker must meet the others."""
        while self.centre.meetings <= self._met and (step := self.leases.next()) is not None:
            if self._pushing is not None and self._pushing.done():
                self._pull()
            yield step

    def finish_step(self, step: int, orders: dict[int, int]) -> None:
        self._steps.append((step, self._pulled + (self._pushing is not None)))
        self._last_step, self._orders = max(step, self._last_step), self._orders | orders

    def push_if_due(self) -> None:
        if len(self._steps) >= self.leases.between_pushes:
            self._push()
            if self.group.size == 1:  # the centre is on its node, and the result then repeats
                self._pull()

    def _push(self) -> None:
        self._pull()
        steps, self._steps, self._on_their_way = self._steps, [], len(self._steps)
        if steps:
            seen, orders, self._orders = fmean(it for _, it in steps), self._orders, {}
            push = Push([it for it, _ in steps], seen, self._schedules.take_unpushed(), orders)
            self._pushing = self.centre.push(push, self._replica.take_push(), self._pulled)

    def _pull(self) -> None:
        if self._pushing is None:
            return
        (pushed, pulled), self._pushing = self.centre.result(self._pushing), None
        if pushed.outcome == "other samples":
            raise TrainingError(
                "The sampler has drawn another order here than on another worker, so samples "
                "would be left out. With an asynchronous sync, its order must follow from the "
                "epoch and its generator's seed."
            )
        self.standing, self._pulled, self._on_their_way = (
            pushed.standing,
            pushed.standing.version,
            0,
        )
        self._replica.merge(pulled)
        self._schedules.follow(self.standing.schedules)

    def _flush(self) -> None:
        self._push()
        self._pull()

    def become_centre(self) -> None:
        """This worker alone, for a checkpoint. The others train on."""
        self._flush()
        self._load(*self.centre.look(keep=True))

    def _load(self, standing: Standing, contents: Contents) -> None:
        position = self.state.position
        self.standing, self._pulled = standing, standing.version
        position.pushes, position.done = standing.version, deepcopy(standing.done)
        self._replica.load(contents)
        self._schedules.follow(standing.schedules)
        self._move_to(standing.steps)

    def meet(self, stop: bool = False) -> bool:
        """Afterwards every replica is the centre. Returns whether the loop has ended."""
        urgent = stop or self.centre.meetings > self._met
        self._flush()
        self.leases.clear()
        own = RoundMessage(_Arrival(self.centre.release(self.leases.length, urgent, stop)))
        found: tuple[Standing, Contents]

        def work() -> RoundMessage[_Arrival]:
            nonlocal found
            self.group.confirm_call()
            found = self.centre.look(keep=False)
            return own

        messages = self.run_round(Call("a meeting of the workers"), work)
        self._met = max(message.body.meetings for message in messages)
        self._load(*found)
        if found[0].finished:
            self._open = False
            self._share_variables()
        return found[0].finished

    def _share_variables(self) -> None:
        """All take those of the worker that had the last step, and so go on alike."""
        state, group = self.state, self.group
        others = {
            name: it
            for name, it in state.tracked.objects.items()
            if not isinstance(it, nn.Module | LRScheduler)
            and not any(f"{owner}.".startswith(f"{name}.") for owner in state.tracked.optimizers)
        }

        def work() -> RoundMessage[None]:
            group.confirm_call()
            last = [json.loads(it) for it in group.gather_bytes(b"%d" % self._last_step)]
            if group.size == 1 or last.index(max(last)) != group.rank:
                return RoundMessage(None)
            own = {
                "variables": state.variables.save(only_this_loop=True),
                "values": state.values,
                "objects": {name: it.state_dict() for name, it in others.items()},
                "findings": {key: getattr(state.position, key) for key in _FINDINGS},
            }
            return RoundMessage(None, [group.worker, pack(own, "the script's variables")])

        messages = self.run_round(Call("the end of an asynchronous loop"), work)
        for worker, data in (message.tensors for message in messages if message.tensors):
            if worker != group.worker:
                theirs = unpack(data, state.device)
                restorer = state.variables.restorer(theirs["variables"])
                state.set_values(theirs["values"])
                restorer.apply()
                vars(state.position).update(theirs["findings"])
                for name, saved in theirs["objects"].items():
                    others[name].load_state_dict(saved)

    def end_loop(self) -> None:
        """A `break` on one worker ends the loop for all."""
        if self._open:
            self.meet(stop=True)
        self._reducers.clear()
        self._replica.close()
