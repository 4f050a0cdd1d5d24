"""What these benchmarks share."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from tests.support.jobs import run

_HERE = Path(__file__).parent
FASHION = "/usr/share/datasets/fashion-mnist"


def is_quick(description: str | None) -> bool:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="short runs, to see that it works")
    return parser.parse_args().quick


def metrics(script: str, workers: int, names: list[str], **spec: Any) -> list[dict[int, float]]:
    """Run one of the scripts, and return these series by step."""
    text = (_HERE / "scripts" / script).read_text()
    files = {"work.py": (_HERE.parent / "peers" / "scripts" / "work.py").read_text()}
    with tempfile.TemporaryDirectory() as folder:
        job = run(Path(folder), text, workers, files=files, patience=None, **spec)
    return [job.metric(name) for name in names]
