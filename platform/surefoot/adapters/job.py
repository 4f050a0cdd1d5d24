"""What an adapter asks of the job, in a loop or outside one."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from surefoot.adapters.random_state import RandomState
from surefoot.training.comm.rounds import Call, RoundMessage
from surefoot.training.errors import TrainingError
from surefoot.training.run import Run
from surefoot.training.session import Session

T = TypeVar("T")


def unsupported(what: str, remedy: str = "") -> TrainingError:
    either = f"{remedy}, or use" if remedy else "Use"
    return TrainingError(f"kind: trainer cannot run {what}. {either} kind: torchrun.")


def require_version(name: str, version: str, oldest: tuple[int, int]) -> None:
    major, minor = map(int, version.split(".")[:2])
    if major != oldest[0] or minor < oldest[1]:
        wanted = f"{name}>={oldest[0]}.{oldest[1]},<{oldest[0] + 1}"
        raise unsupported(
            f"{name} {version}, with which it is not tested", f'Add "{wanted}" to pip'
        )


class Job:
    def __init__(self, session: Session, devices: int | None) -> None:
        self.session = session
        self.devices = devices  # None if the spec does not say
        self.run = Run(session)
        self.random = RandomState()
        self.has_trainer = False
        self.on_first_lead: Callable[[], None] | None = None

    def is_leader(self) -> bool:
        """The others wait here until `end_block`, and one stands in if the leader dies."""
        session = self.session
        leads = session.is_leader("a test for the main process")
        if leads and not session.in_round and session.in_script() and self.on_first_lead:
            catch_up, self.on_first_lead = self.on_first_lead, None
            catch_up()
        return leads

    def end_block(self) -> None:
        self.session.end_leaders_block()
        self.session.group.tick()

    def gather(self, what: str, compute: Callable[[], T]) -> list[T]:
        """What each worker computes, by rank."""
        self.end_block()
        messages = self.session.run_round(Call(what), lambda: RoundMessage(None, [compute()]))
        return [message.tensors[0] for message in messages]

    def agree(self, what: str, value: T) -> T:
        """The leader's, where clocks or rounding could make workers decide differently."""
        if self.session.alone or self.session.in_round:
            return value
        return self.gather(f"the agreement on {what}", lambda: value)[0]

    def once(self, fn: Callable[[], T]) -> T:
        self.end_block()
        with self.random.put_aside():
            return self.run.once(fn)

    def first_workers_checkpoint(self, find: Callable[[], Any]) -> Any:
        """A joiner must set up as the first worker did, though it could find a newer one."""
        path = self.once(lambda: None if (it := find()) is None else str(it))
        if path is not None and path.startswith("/") and not Path(path).exists():
            raise TrainingError(
                f"The script resumes from {path}, which is missing. Every worker that joins needs "
                "it, so copy it to a folder from which the script does not delete."
            )
        return path

    def log(self, values: Mapping[str, Any]) -> None:
        """Those that are numbers."""
        numbers = {
            name: value
            for name, value in values.items()
            if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        }
        self.run.log(**numbers)

    def check_folder(self, setting: str, folder: Any) -> None:
        own, path = self.session.state.variables.folder, Path(folder).resolve()
        if own != "\0" and not path.is_relative_to(own):
            self.session.warn_once(
                f"{setting} is {folder}, so what is saved there is not kept with the job, and "
                "every node must share it. To download it, use a relative path or "
                "SUREFOOT_CHECKPOINT_DIR."
            )

    @contextmanager
    def running(self, **roots: Any) -> Iterator[None]:
        """Around a trainer's call. The variables that these reach are part of the job's state."""
        variables = self.session.state.variables
        self.end_block()
        before = variables.of_framework
        variables.of_framework = roots | dict(before)
        try:
            yield
            self.end_block()
        finally:
            variables.of_framework = before

    def around(self, method: Callable[..., T]) -> Callable[..., T]:
        """A trainer's method, within `running`."""

        @wraps(method)
        def call(trainer: Any, *arguments: Any, **keywords: Any) -> T:
            with self.running(trainer=trainer):
                return method(trainer, *arguments, **keywords)

        return call


class Rank(int):
    """0 in arithmetic, so that all workers compute alike. Compared, it is 0 only on the leader."""

    job: Job

    def __new__(cls, job: Job) -> "Rank":
        rank = super().__new__(cls, 0)
        rank.job = job
        return rank

    def _value(self) -> int:
        """A framework's messages are not worth waiting for, and a joiner repeats some."""
        asking = sys._getframe(2)
        guarded = asking.f_locals.get("fn") if asking.f_code.co_name == "wrapped_fn" else None
        module = getattr(guarded, "__module__", None) or ""
        if module.endswith(".rank_zero") or asking.f_code.co_name == "should_log":
            return int(not self.job.session.leading)
        return int(not self.job.is_leader())

    def __eq__(self, other: object) -> bool:
        return self._value() == other if other in (0, 1) else False

    def __ne__(self, other: object) -> bool:
        return self._value() != other if other in (0, 1) else True

    def __gt__(self, other: int) -> bool:
        return self._value() > other

    def __ge__(self, other: int) -> bool:
        return self._value() >= other

    def __lt__(self, other: int) -> bool:
        return self._value() < other

    def __le__(self, other: int) -> bool:
        return self._value() <= other

    def __bool__(self) -> bool:
        return bool(self._value())

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (0,)
