"""Errors of the training library."""


class TrainingError(ValueError):
    """The script uses Surefoot in a way that cannot give a right result."""


class Interrupted(BaseException):
    """The group is gone. Never reaches the script, and must pass through its `except Exception`."""
