"""Stands between a Trainer and its callbacks."""

import re
from collections.abc import Callable
from typing import Any

from surefoot.adapters.job import Job
from surefoot.training.variables.namespaces import package_of

# The job has each step's own loss, and its own clock.
_NOT_CHARTED = re.compile(r"loss|epoch|total_flos|.*_(runtime|per_second|preparation_time)")
_MAY_DECIDE = ("on_step_end", "on_epoch_end", "on_evaluate", "on_log", "on_save")


class Events:
    """In place of `CallbackHandler.call_event`."""

    def __init__(self, job: Job, handler: Any) -> None:
        # While it trains: told of each event first, and says whether the callbacks are to get it.
        self.before: Callable[[str], bool] = lambda _: True
        self._job, self._handler = job, handler

    def __call__(self, event: str, args: Any, state: Any, control: Any, **more: Any) -> Any:
        job, handler = self._job, self._handler
        job.end_block()
        if not self.before(event):
            return type(control)()
        if event == "on_log":
            job.log(
                {name: it for name, it in more["logs"].items() if not _NOT_CHARTED.fullmatch(name)}
            )
        control = type(handler).call_event(handler, event, args, state, control, **more)
        job.end_block()
        others = (package_of(it.__module__) != "transformers" for it in handler.callbacks)
        if event in _MAY_DECIDE and any(others):  # one of them may look at the clock
            flags = {name: bool(value) for name, value in vars(control).items()}
            vars(control).update(job.agree("what the callbacks ask for", flags))
        return control
