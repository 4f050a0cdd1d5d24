"""The API without a controller, with helpers that submit jobs and write through the store.

A test module gets the `api` fixture with `pytest_plugins = ["tests.support.service"]`.
Modules import this one before pytest loads it as a plugin, hence: PYTEST_DONT_REWRITE
"""

import io
import json
import os
import time
import zipfile
from datetime import UTC, datetime

import pytest

from surefoot.checkpoints import catalog
from surefoot.protocol.reports import LogLine
from surefoot.scheduling.view import ClusterView, NodeView
from surefoot.store.snapshots import write_snapshot
from surefoot_harness.api_server import ApiServer

SCRIPT = b"print('hello')\n"


def zip_of(files, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


class Api(ApiServer):
    def client_for(self, name, role):
        created = self.http.post("/tokens", json={"name": name, "role": role})
        return self.client(created.json()["token"])

    def post_job(self, code=("train.py", SCRIPT), http=None, headers=None, form=(), **spec):
        data = {"spec": json.dumps({"entrypoint": "train.py", **spec}), **dict(form)}
        return (http or self.http).post("/jobs", data=data, files={"code": code}, headers=headers)

    def submit(self, **options):
        response = self.post_job(**options)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def post_sweep(self, search, http=None, headers=None, form=(), **spec):
        search = {"metric": "loss", "goal": "minimize", **search}
        data = {"spec": json.dumps({"entrypoint": "train.py", "search": search, **spec})}
        files = {"code": ("train.py", SCRIPT)}
        return (http or self.http).post(
            "/sweeps", data={**data, **dict(form)}, files=files, headers=headers
        )

    def submit_sweep(self, search, **options):
        response = self.post_sweep(search, **options)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def sweep(self, sweep_id, until=lambda sweep: True):
        deadline = time.monotonic() + 60
        while not until(sweep := self.http.get(f"/sweeps/{sweep_id}").json()):
            assert time.monotonic() < deadline, sweep
            time.sleep(0.02)
        return sweep

    def trials(self, sweep_id, count):
        return self.sweep(sweep_id, lambda sweep: len(sweep["trials"]) >= count)["trials"]

    def print(self, job_id, *lines, worker="w1"):
        self.record(job_id, [LogLine(time.time(), worker, line) for line in lines])

    def snapshot(self, gpus=0, taken=None):
        node = NodeView(
            id="f00d" * 14,
            hostname="n1",
            address="127.0.0.1",
            cpus=8,
            gpus=gpus,
            memory_bytes=10**9,
        )
        with self.service.database.write() as connection:
            write_snapshot(connection, ClusterView(time=taken or datetime.now(UTC), nodes=[node]))

    def checkpoint(self, job_id, step, weights=b"weights", artifacts=None):
        """Commit a checkpoint and publish its artifacts. Returns its name."""
        folder, name = self.service.storage.job(job_id), f"{step:08}"
        published = {}
        for index, (path, data) in enumerate((artifacts or {}).items()):
            stored = catalog.write_file(folder, f"blobs/{name}-{index}", data)
            published[path] = catalog.Artifact(blob=f"{name}-{index}", **stored.model_dump())
        file = catalog.write_file(folder, f"{catalog.SHARED}/{name}-weights", weights)
        file = file.model_copy(update={"shared": f"{name}-weights"})
        manifest = catalog.Manifest(
            name=name,
            step=step,
            created=time.time(),
            reason="timer",
            objects=["model", "opt"],
            files={"state.safetensors": file},
            artifacts=published,
        )
        catalog.write_manifest(folder, manifest.folder, manifest)
        catalog.write_artifacts(folder, published)
        return name

    def stored_code(self, job_id):
        stored = catalog.inputs_of(self.service.storage, job_id).read(catalog.CODE)
        with zipfile.ZipFile(io.BytesIO(stored)) as code:
            return {name: code.read(name) for name in code.namelist()}

    def is_empty(self):
        return self.http.get("/jobs").json()["total"] == 0 and not self.service.storage.names(
            "jobs"
        )


@pytest.fixture
def api_home(tmp_path, monkeypatch):
    """A home folder that clients in this process and its children find."""
    for name in [name for name in os.environ if name.startswith("SUREFOOT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SUREFOOT_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def api(api_home):
    with Api(api_home) as running:
        yield running
