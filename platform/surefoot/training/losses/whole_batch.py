"""One `step.backward`, from the probe to the hooks. Most take one round, in the strategy."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from surefoot.training.comm.rounds import Call, RoundMessage
from surefoot.training.errors import TrainingError
from surefoot.training.forward.modules import Modules
from surefoot.training.forward.side_effects import SideEffects
from surefoot.training.forward.state import needs_rule
from surefoot.training.gradients.backward import BackwardResult, NeedsDivisors, NeedsProbe
from surefoot.training.gradients.divisors import totals_of
from surefoot.training.gradients.request import BackwardRequest, leaving_no_trace
from surefoot.training.losses.encoding import Encoding
from surefoot.training.losses.plan import Plan
from surefoot.training.losses.probe import Probe
from surefoot.training.session import Session
from surefoot.training.state import guards


@dataclass
class _Terms:
    micro_batches: list[tuple[int, dict[str, tuple[float, float]]]]  # number, and terms by site


def site_of(line: str, ordinal: int, function: Callable[..., Any]) -> str:
    """One line may call `backward` with several functions, and L-BFGS with one many times."""
    code = getattr(function, "__code__", None)
    return f"{line} {min(ordinal, 3)} {code.co_firstlineno if code else type(function).__name__}"


def modules_of(session: Session, site: str, name: str, function: Callable[..., Any]) -> Modules:
    assert session.loop is not None
    if site not in session.loop.modules:
        state, reached = session.state, SideEffects(name, function).reached
        session.loop.modules[site] = Modules(state.tracked, state.merge_rules, reached)
    return session.loop.modules[site]


class WholeBatch:
    def __init__(self, session: Session, site: str, request: BackwardRequest) -> None:
        self._session = session
        self._state, self._group = session.state, session.strategy.step_group
        self._request = request
        self._site = site
        self._plan = Plan(**self._state.position.plans.get(site, {}))
        self._probed = False

    def backward(self) -> BackwardResult:
        request, position = self._request, self._state.position
        several = len(request.batch.sizes) > 1
        if several:
            _refuse_sync_batch_norm(request.modules)
        if self._plan.count(position.call, several, self._group.size):
            self._probe()
        position.plans[self._site] = vars(self._plan)
        if request.encode is not None:
            request = self._encoded()
        elif several and request.cut and self._plan.by_divisor and not request.per_micro_batch:
            request = replace(request, divisor_unit=self._plan.unit or 1.0)
            request = self._with_totals(request) if self._plan.two_passes else request
        while True:
            try:
                with guards.run_state_unchanged(self._state):
                    return self._session.strategy.backward(request)
            except NeedsDivisors as lack:
                self._plan.two_passes = not lack.one_term
                request = self._with_totals(request)
            except NeedsProbe as lack:
                if not self._probed:
                    self._probe()
                if unknown := [name for name in lack.buffers if name not in position.alike]:
                    raise needs_rule(unknown[0]) from None

    def _call(self, what: str) -> Call:
        """Its name begins as the backward's own does, for when workers disagree."""
        request, step = self._request, self._state.position.step
        name = f"step.backward number {request.ordinal + 1} of step {step}, {what}"
        return Call(name, request.line, (request.dataset, request.batch.checksum))

    def _probe(self) -> None:
        session, first = self._session, not self._plan.probed
        self._probed = self._plan.probed = True
        probe = Probe(self._request, self._state, self._group, session.harmless)
        with guards.run_state_unchanged(self._state):
            messages = session.run_in_step(self._call("in its probe"), probe.compute)
        failure = probe.conclude([message.body for message in messages], self._plan)
        if failure and first:
            session.event(
                "warning",
                f"Surefoot could not check that the loss at {self._request.line} is the same "
                f"however the batch is cut, as it fails on other cuts with {failure}",
            )

    def _with_totals(self, request: BackwardRequest) -> BackwardRequest:
        state, group, sizes = self._state, self._group, request.batch.sizes

        def work() -> RoundMessage[_Terms]:
            found = []
            with leaving_no_trace(request, state) as forward_state:
                for number in group.share(len(sizes)):
                    group.raise_if_outdated()
                    with forward_state.micro_batch():
                        returned, terms = request.forward(number, state, group)
                        read = {term.site: term.read() for term in terms}
                        found += [(number, read)] * (returned is not None)
                        del returned, terms
            return RoundMessage(_Terms(found))

        messages = self._session.run_in_step(self._call("for its divisors"), work)
        counted = dict(it for message in messages for it in message.body.micro_batches)
        totals = totals_of(counted[number] for number in sorted(counted))
        return replace(request, totals=totals, counted=sum(sizes[number] for number in counted))

    def _encoded(self) -> BackwardRequest:
        session, request = self._session, self._request
        encoding = Encoding(
            request,
            self._state,
            self._group,
            compare=self._probed or not self._state.position.loop_steps,
        )
        messages = session.run_in_step(self._call("to encode"), encoding.encode)
        with session.sharing_out(reseed_own=False):
            encoding.compute_loss(messages)
        self._state.position.weight_scales.pop(request.ordinal, None)  # its sum needs no correction
        return replace(request, finish=encoding.finish)


def _refuse_sync_batch_norm(modules: Modules) -> None:
    for name, module in modules.sync_batch_norms.items():
        if module.training:
            raise TrainingError(
                f"{name} is a SyncBatchNorm, which asks for the whole batch's statistics, but the "
                "model sees one micro-batch at a time. Use BatchNorm, which normalises over a "
                "micro-batch, or GroupNorm; or set micro_batch_size to batch_size."
            )
