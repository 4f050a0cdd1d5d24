"""What these benchmarks share."""

import argparse
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from surefoot.checkpoints import catalog
from surefoot.jobs.spec import JobSpec
from surefoot.local_runner.runner import LocalRunner
from surefoot.protocol.reports import Launch, MetricPoint
from surefoot.storage import Storage

_HERE = Path(__file__).parent
FASHION = "/usr/share/datasets/fashion-mnist"


def is_quick(description: str | None) -> bool:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="short runs, to see that it works")
    return parser.parse_args().quick


def metrics(script: str, workers: int, names: list[str], **spec: Any) -> list[dict[int, float]]:
    """Run one of the scripts, and return these series by step."""
    spec |= {"entrypoint": script, "workers": workers, "resources": {"cpu": 1, "gpu": 0}}
    with tempfile.TemporaryDirectory() as folder:
        job = Storage(folder).job("job")
        with job.create(catalog.CODE) as file, zipfile.ZipFile(file, "w") as code:
            code.write(_HERE / "scripts" / script, script)
            code.write(_HERE.parent / "peers" / "scripts" / "work.py", "work.py")
        env = {"SHARED_FOLDER": folder}
        launch = Launch("job", 1, JobSpec.model_validate(spec), folder, f"{folder}/cache", {}, env)
        with LocalRunner(launch, workers) as runner:
            if (report := runner.finish()).phase != "succeeded":
                raise SystemExit(f"{script} failed: {report.error or report.reason}")
    points = [record for record in runner.records if isinstance(record, MetricPoint)]
    return [{point.step: point.value for point in points if point.name == name} for name in names]
