"""One call of `run.evaluate` or `run.predict`, live or in a replay."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from surefoot.training import outputs, sampled_order
from surefoot.training.comm.group import WorkerGroup
from surefoot.training.comm.rounds import Call
from surefoot.training.data.batching import Batching
from surefoot.training.errors import TrainingError
from surefoot.training.evaluation.one_pass import OnePass
from surefoot.training.session import Session
from surefoot.training.state.journal import Recorded

_VERIFY_STEPS = 4


@dataclass
class Evaluation:
    session: Session
    name: str  # "evaluate" or "predict"
    line: str
    batching: Batching
    fn: Callable[..., Any]
    carry: bool

    def run(self) -> Any:
        session, state = self.session, self.session.state
        if session.in_round:
            raise TrainingError(f"run.{self.name} cannot be called from loss_fn or an evaluation.")
        if session.in_leased_step:
            raise TrainingError(
                f"run.{self.name} at {self.line} is inside a loop, but with sync: "
                f"{session.config.sync.method} no two workers are in the same step. Call it "
                "between loops, as after each run.steps(..., epochs=1)."
            )
        between_loops = session.loop is None
        recorded = session.begin_call(self.name, self.line) if between_loops else None
        self._repeat = session.repeat("evaluate")
        if between_loops:
            session.config.enforce_determinism()
            state.tracked = state.tracked.refreshed()
        if recorded is not None:
            tree, changes = self._replay(recorded)
        else:
            if between_loops:
                session.compare_replicas(Call(f"run.{self.name}", self.line))
            tree, changes = outcome = self._compute(session.group)
            if between_loops:
                session.record(lambda: session.journal.of_evaluation(self.name, outcome))
        if changes:
            self._pass(session.group).commit(changes)
        where = "after evaluate", state.position.call
        session.reseed(*where, *session.repeat(*where))
        return outputs.build(tree)

    def _pass(self, group: WorkerGroup) -> OnePass:
        session = self.session
        # All predictions are needed, as the script may use them by position.
        shortened = session.config.verifying and self.name == "evaluate"
        return OnePass(
            state=session.state,
            group=group,
            batching=self.batching,
            seed=session.config.seed,
            repeat=self._repeat,
            fn=self.fn,
            predicting=self.name == "predict",
            carry=self.carry,
            harmless=session.harmless,
            most_steps=_VERIFY_STEPS if shortened else None,
        )

    def _compute(self, group: WorkerGroup) -> Any:
        session, batching, variables = self.session, self.batching, self.session.state.variables
        shared = group is session.group
        if session.loop is None:
            variables.find_generators()
        if batching.sampling is not None:
            order = sampled_order.draw(session, batching, 0, None, "evaluate", *self._repeat)
            batching.follow(sampled_order.agree(session, order, self.line) if shared else order)
        call = Call(f"run.{self.name} over {batching.describe()}", self.line)
        data = {"dataset": batching.dataset, "collate_fn": batching.collate_fn}
        with session.strategy.global_model(), variables.ignoring_changes(data):
            one_pass = self._pass(group)
            if shared:
                return one_pass.outcome(session.run_round(call, one_pass.compute))
            with session.sharing_out():
                return one_pass.outcome([one_pass.compute()])

    def _replay(self, recorded: Recorded) -> Any:
        session = self.session
        return session.journal.replay_evaluation(
            recorded,
            self.name,
            self.line,
            self.batching.describe(),
            lambda: self._compute(session.group.alone()),
        )
