"""Lets the host queue one micro-batch after another without waiting for the GPU.

It needs two facts that lie on the GPU: whether a micro-batch's weight is above 0, and which buffers
the micro-batch has changed. It assumes the usual answers, and checks them all with one wait before
anything is sent. If one was wrong, the worker computes its share again and waits for each answer,
so the result is the same to the bit.
"""

import math

import torch
from torch import Tensor

_PAUSE = 100  # steps without assumptions after a wrong one, which has cost up to a step


class WrongAssumption(Exception):
    """What this worker has computed in this round must be thrown away."""


class Assumptions:
    def __init__(self, enabled: bool = True) -> None:
        self._conditions: list[Tensor] = []
        self._paused_until = 0 if enabled else math.inf

    def allowed(self, step: int) -> bool:
        return step >= self._paused_until

    def add(self, condition: Tensor) -> None:
        self._conditions.append(condition)

    def clear(self) -> None:
        self._conditions = []

    def check(self, step: int) -> None:
        conditions, self._conditions = self._conditions, []
        if conditions and not torch.stack([c.to(conditions[0].device) for c in conditions]).all():
            self._paused_until = step + _PAUSE
            raise WrongAssumption
