"""`surefoot profile`, on a worker whose script uses the library."""

from pathlib import Path

from surefoot.protocol import messages as m
from surefoot.protocol.reports import Request
from surefoot.workers.profiling import Profile, path_of
from surefoot.workers.supervisor_channel import SupervisorChannel


class Profiles:
    def __init__(self, channel: SupervisorChannel, output: Path) -> None:
        self._channel, self._output = channel, output
        self._taken = 0  # the last request's number
        self._open: tuple[Request, Profile] | None = None

    def before_step(self) -> None:
        order: m.TakeProfile | None = self._channel.latest(m.TakeProfile)
        if order is None or order.request.number <= self._taken or self._open:
            return
        request, self._taken = order.request, order.request.number
        target = self._output / path_of(request.number, self._channel.worker)
        try:
            self._open = request, Profile(request.steps, target)
        except RuntimeError as error:
            self._channel.answer(request, f"takes no profile, as {error}.")

    def after_step(self, last: bool = False) -> None:
        if self._open is not None and (last or self._open[1].step()):
            (request, profile), self._open = self._open, None
            profile.save()
            path = path_of(request.number, self._channel.worker)
            self._channel.answer(request, f"has profiled {profile.steps} steps: {path}.", path=path)
