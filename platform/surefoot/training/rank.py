"""What `surefoot.init()` returns under `kind: torchrun`, where the script runs its own loop.

It appends lines of JSON to a file that the rank's worker reads.
"""

import base64
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import index
from pathlib import Path
from typing import Any, NoReturn

from surefoot import gpus, media
from surefoot.jobs.arguments import CHECKPOINT_DIR
from surefoot.protocol.messages import RANK_FOLDER, RANK_LINES
from surefoot.training import devices, params
from surefoot.training.cache import cache_folder
from surefoot.training.errors import TrainingError
from surefoot.training.gradients.results import read_scalars


class RankRun:
    def __init__(self) -> None:
        self.id = os.environ["TORCHELASTIC_RUN_ID"]
        self.is_leader = os.environ["RANK"] == "0"
        self.output_dir = Path(os.environ[CHECKPOINT_DIR])
        visible = list(filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(",")))
        each = len(visible) // int(os.environ["LOCAL_WORLD_SIZE"])
        own = each * int(os.environ["LOCAL_RANK"])
        self.device = devices.gpu(own) if visible and not gpus.logical() else devices.CPU
        self._params: dict[str, Any] = json.loads(os.environ["SUREFOOT_PARAMS"])
        self._readers: set[str] = set()

    @property
    def params(self) -> dict[str, Any]:
        if (file := sys._getframe(1).f_code.co_filename) not in self._readers:
            self._readers.add(file)
            tell({"read": sorted(params.read_in(file))})
        return self._params

    def log(self, *, step: int | None = None, **values: Any) -> None:
        """Those of rank 0 are kept. Without `step`, a name that comes again begins the next."""
        if self.is_leader:
            scalars, others = media.split(values)
            shown = {name: media.encode(it) for name, it in others.items()}
            numbers = read_scalars(scalars)
            items = {
                n: [kind, base64.b64encode(data).decode()] for n, (kind, data) in shown.items()
            }
            tell(
                {"step": None if step is None else index(step), "numbers": numbers, "media": items}
            )

    @contextmanager
    def cache(self, name: str) -> Iterator[Path]:
        with cache_folder(Path(os.environ["SUREFOOT_CACHE_DIR"]), name) as folder:
            yield folder

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TrainingError(
            "With kind: torchrun, the run has only id, params, device, is_leader, output_dir, log "
            "and cache. To train with run.steps, remove kind from the spec."
        )

    track = merge = steps = evaluate = predict = once = build = save = _refuse
    state = property(_refuse)


def tell(line: dict[str, Any]) -> None:
    with Path(os.environ[RANK_FOLDER], RANK_LINES).open("a") as file:
        file.write(json.dumps(line) + "\n")
