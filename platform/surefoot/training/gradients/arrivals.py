"""Tells when each bucket is whole, during the backward pass in which buckets are sent."""

import threading
from collections.abc import Callable

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from surefoot.training.gradients.buckets import Layout
from surefoot.training.gradients.hooks import OwnHook


class Arrivals:
    """`take` gets each dense gradient of a bucket that has not left. `send` sends the next bucket.

    With reentrant checkpointing a parameter can get a gradient twice in one pass. One that comes
    after its bucket has left stays in `.grad`, and from then on that bucket waits for the end.
    """

    def __init__(
        self, layout: Layout, take: Callable[[str, Tensor], None], send: Callable[[int], None]
    ) -> None:
        self.sent = 0  # buckets, in this round
        self.late = False  # a gradient came after its bucket had left
        self._layout, self._take, self._send = layout, take, send
        self._active = False
        self._awaited: list[set[str]] = []  # for each bucket
        self._repeating: set[str] = set()
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._hooks: list[RemovableHandle] = []

    def begin(self) -> None:
        """A round in which it is used. Its hooks cost time, so there are none before that."""
        self.sent, self.late = 0, False
        self._hooks = self._hooks or [
            parameter.register_post_accumulate_grad_hook(OwnHook(self._hook, name))
            for name, parameter in self._layout.parameters.items()
        ]

    def backward(self, loss: Tensor, sending: bool) -> None:
        self._awaited = [set(bucket.offsets) for bucket in self._layout.buckets] if sending else []
        self._active = True
        try:
            loss.backward()
        finally:
            self._active = False

    def _hook(self, name: str, parameter: Tensor) -> None:
        gradient = parameter.grad
        if not self._active or gradient is None:
            return
        with self._lock:
            bucket = self._layout.bucket_of[name]
            if bucket < self.sent:
                self._repeating.add(name)
                self.late = True
            elif not gradient.is_sparse:
                self._take(name, gradient)
                if self._awaited and name not in self._repeating:
                    self._awaited[bucket].discard(name)
                    while self.sent < len(self._awaited) and not self._awaited[self.sent]:
                        self._send_next()

    def send_rest(self) -> None:
        while self.sent < len(self._layout.buckets):
            self._send_next()

    def _send_next(self) -> None:
        self._send(self.sent)
        self.sent += 1

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
