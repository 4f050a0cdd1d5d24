"""What callbacks set up only on the main process, such as a writer, made again for a new leader."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from copy import copy
from typing import Any

from surefoot.adapters.job import Job
from surefoot.training.variables.kinds import ATOMS


def _present(callback: Any) -> dict[str, Any]:
    return {name: it for name, it in getattr(callback, "__dict__", {}).items() if it is not None}


class LeadersSetup:
    def __init__(self, job: Job, callbacks: Callable[[], Sequence[Any]]) -> None:
        # By callback, the attributes that the leader's gained; None for what cannot be copied.
        self.made: dict[int, dict[str, Any]] = {}
        self._job, self._callbacks = job, callbacks
        self._before = {id(it): set(_present(it)) for it in callbacks()}

    def finish(self) -> None:
        """After the hooks that start the training."""
        made = dict(enumerate(map(self._gained, self._callbacks())))
        self.made = self._job.agree("the callbacks' attributes", made)

    def _gained(self, callback: Any) -> dict[str, Any]:
        folder, before = (
            self._job.session.state.variables.folder,
            self._before.get(id(callback), ()),
        )
        return {
            name: it if type(it) in ATOMS and folder not in str(it) else None
            for name, it in _present(callback).items()
            if name not in before
        }

    @contextmanager
    def catching_up(self) -> Iterator[Iterator[Any]]:
        """Gives a copy of each callback that still lacks some, to call those hooks again on."""
        made = [(it, self.made.get(n, {})) for n, it in enumerate(self._callbacks())]
        for callback, values in made:
            vars(callback).update(values | _present(callback))

        def copies() -> Iterator[Any]:
            for callback, values in made:
                if lacking := values.keys() - _present(callback).keys():
                    yield (twin := copy(callback))
                    vars(callback).update({name: vars(twin).get(name) for name in lacking})

        with redirect_stdout(io.StringIO()):
            yield copies()
        self._job.session.restore_files()  # a log may have been opened with "w"
