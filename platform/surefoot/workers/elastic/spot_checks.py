"""Before a worker that has joined or resumed trains, it shows that it computes as the job does.

`loss_fn` is known only within a step. So a joiner is compared with a member at the next `backward`,
and a checkpoint gets its spot check when the leader reaches the `backward` that follows it.
"""

import json
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass

from surefoot.training import spot_check
from surefoot.training.comm.rounds import Call, RoundMessage, no_work, stream_differs
from surefoot.training.errors import TrainingError
from surefoot.training.gradients.request import BackwardRequest
from surefoot.training.session import Session
from surefoot.training.spot_check import SpotCheck
from surefoot.training.variables.script_variables import Watch
from surefoot.workers.capture import mute_output

_LEAVING_SECONDS = 10.0
_REMEDIES = {
    "samples": (
        "Every worker must see the same samples at the same indices: sort file listings, give each "
        "generator a seed, and make data that cannot be made again with run.once."
    ),
    "loss": (
        "Something that loss_fn reads is not what it was, such as a file, the clock or an unseeded "
        "generator. Keep it in run.state, give it to run.track, or compute it with run.once."
    ),
}


@dataclass
class _Standing:
    proven: bool
    check: str | None


def encode(check: SpotCheck) -> bytes:
    return json.dumps(asdict(check)).encode()


def _decode(text: str) -> SpotCheck:
    return SpotCheck(**json.loads(text))


class SpotChecks:
    def __init__(self, session: Session, save: Callable[[str, bytes], None]) -> None:
        self.proven = False
        self.failed = False  # so this worker must not train, nor touch the job's files
        self.others_passed = True  # or there is none that could go on
        self.expected: str | None = None  # by the checkpoint that this worker has resumed
        self.due = False  # the members have changed since the last `backward`
        self.owed: str | None = None  # the checkpoint that awaits one
        self.owed_on_leaving = False  # this worker has saved that one, and is parked
        self.leaving = False  # the script runs on only as far as its next `backward`
        self._stopped = threading.Event()
        self._session = session
        self._save = save
        self._data: Watch | None = None  # of the loop at whose end that checkpoint was taken
        self._with_loss = True

    def owe(self, checkpoint: str, ended_data: Watch | None = None) -> None:
        if self._session.config.sync.asynchronous:
            return
        self.owed, self._data, self._with_loss = checkpoint, ended_data, ended_data is None
        if self.expected is not None and not self.proven:
            self._save(checkpoint, self.expected.encode())
            self.owed = None

    def leave(self) -> None:
        self.leaving = True
        mute_output()

    def stop_if_leaving(self) -> None:
        if self.leaving:
            self.leaving = False
            self._stopped.set()
            threading.Event().wait()  # for the process to end

    def wait_before_exit(self) -> None:
        if self.owed_on_leaving:
            self._stopped.wait(_LEAVING_SECONDS)

    def begin_loop(self) -> None:
        """New data may rightly come out otherwise after a resume, as nothing has trained on it."""
        if self._data is None or self._data.changes(self._session.state.variables.data):
            self.owed = None

    def before_backward(self, request: BackwardRequest) -> None:
        if self.due and not self._session.config.sync.asynchronous:  # no two run the same step
            self.due = False
            self._compare(request)
        self.take_owed(request)

    def take_on_leaving(self, request: BackwardRequest) -> None:
        self.take_owed(request)
        if self._session.config.shard:  # the others have stayed, to give the leader their shards
            self._session.group.run_round(Call("the last spot check"), no_work)

    def take_owed(self, request: BackwardRequest) -> None:
        checkpoint, self.owed = self.owed, None
        if checkpoint is not None:
            with self._session.sharing_out():
                self._save(checkpoint, encode(self._take(request, self._with_loss)))

    def _take(self, request: BackwardRequest, with_loss: bool = True) -> SpotCheck:
        session = self._session
        with_loss &= not session.config.sync.periodic  # whose replicas differ
        return spot_check.take(request, session.state, session.group, with_loss=with_loss)

    def _exchange(self, what: str, check: Callable[[], str | None]) -> list[_Standing]:
        call = Call(what)
        messages = self._session.run_round(
            call, lambda: RoundMessage(_Standing(self.proven, check()))
        )
        return [message.body for message in messages]

    def _compare(self, request: BackwardRequest) -> None:
        members = self._exchange("the check for new workers", lambda: self.expected)
        stored = next((member.check for member in members if member.check), None)
        if not all(member.proven for member in members) and (stored or len(members) > 1):
            own: list[SpotCheck] = []

            def check() -> str:
                # If this raises here alone, the fault is this worker's.
                self.failed = not self.proven and any(member.proven for member in members)
                own[:] = own or [self._take(request)]
                self.failed = False
                return encode(own[0]).decode()

            members = self._exchange("a spot check", check)
            proven = next((member.check for member in members if member.proven), None)
            if not self.proven and (reference := proven or stored or members[0].check):
                job, exact = _decode(reference), self._session.config.exact
                checks = (_decode(member.check or "") for member in members)
                self.others_passed = any(not it.difference(job, exact) for it in checks)
                self._judge(request, own[0], job, resumed=not proven and bool(stored))
        self.proven, self.expected = True, None

    def _judge(
        self, request: BackwardRequest, own: SpotCheck, job: SpotCheck, resumed: bool
    ) -> None:
        exact = self._session.config.exact
        if (what := own.difference(job, exact)) is None:
            return
        with self._session.sharing_out():
            again = self._take(request).difference(own, exact)
        if again in ("samples", what):  # random by design, so there is nothing to compare
            return
        other = "other samples" if what == "samples" else "another loss"
        whose = "before its checkpoint was resumed" if resumed else "on the other workers"
        values = f": {own.loss:.6g}, not {job.loss:.6g}" if what == "loss" else ""
        afresh = " To go on regardless, submit a job with start_from." if resumed else ""
        streamed = what == "samples" and request.batch.checksum
        remedy = stream_differs(request.dataset) if streamed and not resumed else _REMEDIES[what]
        self.failed = True
        raise TrainingError(
            f"At {request.line}, step {own.step} gets {other} here than it did {whose}{values}. "
            f"{remedy}{afresh}"
        )
