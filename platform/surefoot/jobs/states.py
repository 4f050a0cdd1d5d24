"""A job's states, and which may follow which."""

from enum import StrEnum


class State(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Wanted(StrEnum):
    """What a user last asked for. The controller brings an active job's state in line with it."""

    RUNNING = "running"
    PAUSED = "paused"
    CANCELLED = "cancelled"


# A job is in one of these from before its supervisor is started until its workers are gone.
ACTIVE = frozenset({State.STARTING, State.RUNNING})
FINISHED = frozenset({State.SUCCEEDED, State.FAILED, State.CANCELLED})

NEXT: dict[State, frozenset[State]] = {
    State.QUEUED: frozenset({State.STARTING, State.PAUSED, State.CANCELLED, State.FAILED}),
    State.STARTING: frozenset(State) - {State.STARTING},
    State.RUNNING: frozenset(State) - {State.RUNNING},
    State.PAUSED: frozenset({State.QUEUED, State.CANCELLED}),
    State.SUCCEEDED: frozenset(),
    State.FAILED: frozenset({State.QUEUED}),
    State.CANCELLED: frozenset({State.QUEUED}),
}


class IllegalTransition(ValueError):
    """The job's state does not allow what was asked."""
