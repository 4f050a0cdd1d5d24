"""Requests generated from the OpenAPI spec never cause a server error."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from surefoot.protocol.reports import MetricPoint
from tests.support.service import Api

pytest_plugins = ["tests.support.servers", "tests.support.service"]

# Random ids would only ever find a 404. The job that is deleted is another.
CONFIG = """
[parameters]
"path.id" = "{job}"

[[operations]]
include-name = "DELETE /api/v1/jobs/{{id}}"
parameters = {{ "path.id" = "{doomed}" }}

[[operations]]
include-path-regex = "/sweeps/"
parameters = {{ "path.id" = "{sweep}" }}
"""


@pytest.mark.slow
def test_no_request_causes_a_server_error(api_home, postgres_url, tmp_path):
    # PostgreSQL is the stricter of the two databases about values.
    with Api(api_home, database=postgres_url, max_snapshot_age=3600) as api:
        api.snapshot()
        job, doomed = api.submit(), api.submit()
        api.print(job, "a line")
        api.record(job, [MetricPoint(0, "loss", 0, float("nan"))])
        api.checkpoint(job, 1, artifacts={"a.txt": b"a"})
        api.move(doomed, "failed")
        sweep = api.submit_sweep({"params": {"lr": [1, 2]}})
        api.record(api.trials(sweep, 1)[0]["job_id"], [MetricPoint(0, "loss", 0, float("inf"))])
        api.service.closing.set()  # so that the stream of an unfinished job ends
        config = CONFIG.format(job=job, doomed=doomed, sweep=sweep)
        (tmp_path / "schemathesis.toml").write_text(config)
        checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
        result = subprocess.run(
            [
                *(Path(sys.executable).with_name("schemathesis"), "run", f"{api.url}/openapi.json"),
                *("--header", f"Authorization: Bearer {api.settings.home_token()}"),
                *("--checks", checks, "--seed", "1", "--generation-database", "none"),
                *("--phases", os.environ.get("FUZZ_PHASES", "fuzzing")),
                *("--max-examples", os.environ.get("FUZZ_EXAMPLES", "8")),
            ],
            cwd=tmp_path,
            env={**os.environ, "NO_PROXY": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stdout + result.stderr
