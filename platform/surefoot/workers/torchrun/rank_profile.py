"""`surefoot profile`, within a rank's process. A step there is one of its first optimiser."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from surefoot.protocol.messages import PROFILE_REQUEST, RANK_FOLDER

_hooks: list[Any] = []


def begin() -> None:
    """In a signal's handler, so it does no more than set a hook."""
    hooks = sys.modules.get("torch.optim.optimizer")
    register = getattr(hooks, "register_optimizer_step_post_hook", None)
    if register is not None and not _hooks:
        request = json.loads(Path(os.environ[RANK_FOLDER], PROFILE_REQUEST).read_text())
        _hooks.append(register(_Steps(request)))


class _Steps:
    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._optimizer: Any = None
        self._done = False

    def __call__(self, optimizer: Any, *_: Any) -> None:
        from surefoot.workers.profiling import Profile

        if self._done:
            return
        if self._optimizer is None:
            self._optimizer = optimizer
            try:
                self._profile = Profile(self._request["steps"], Path(self._request["target"]))
            except RuntimeError as error:
                self._answer(str(error))
        elif optimizer is self._optimizer and self._profile.step():
            self._profile.save()
            self._answer(None)

    def _answer(self, problem: str | None) -> None:
        from surefoot.training.rank import tell

        self._done, self._optimizer = True, None
        _hooks.clear()  # torch is going through its hooks, so this one stays, and does nothing
        tell({"profiled": self._request, "problem": problem})
