"""A script in this process, for cases that need no second worker: a job takes a second to start."""

from unittest.mock import patch

import pytest
import torch

from surefoot.training.errors import TrainingError
from surefoot.training.local import LocalSession, local_config
from surefoot.training.run import hosting
from surefoot.training.variables import namespaces
from tests.support import cases


def locally(*parts, **settings):
    """What the script's `result()` gives."""
    names = {"__name__": "__main__", "device": torch.device("cpu")}
    session = LocalSession(local_config(gpus=0, threads=1, **settings))
    try:
        # Or the tests' own modules would be scanned as the script's.
        with hosting(session), patch.object(namespaces, "_own_modules", lambda _: []):
            exec(cases.join("import surefoot; run = surefoot.init()", cases._HEAD, *parts), names)
            return names["result"]()
    finally:
        session.close_loop()
        torch.set_default_dtype(torch.float32)


def refusal(*parts, **settings):
    with pytest.raises(TrainingError) as caught:
        locally(*parts, **settings)
    return str(caught.value)
