"""Uploads that a server did not finish."""

import subprocess
import sys
import time

from sqlalchemy.exc import OperationalError

from surefoot.store import drafts, marks
from surefoot_api import submission
from surefoot_harness.waiting import until
from tests.support.service import SCRIPT, Api

pytest_plugins = ["tests.support.service"]

DIES_WHILE_STORING = """
import os, pathlib, signal, sys
from surefoot_api import submission
from tests.support.service import Api

def copy_part(source, target):
    target.write(source.read(10))
    target.flush()
    os.kill(os.getpid(), signal.SIGKILL)

api = Api(pathlib.Path(sys.argv[1]), storage=sys.argv[2])
submission.shutil = type("Dying", (), {"copyfileobj": copy_part})
api.submit()
"""


def kill_in_mid_upload(home, storage):
    died = subprocess.run([sys.executable, "-c", DIES_WHILE_STORING, home, storage], check=False)
    assert died.returncode == -9
    (part,) = storage.rglob("code.zip.*.part")
    return part


def test_a_restarted_server_removes_its_part_and_nothing_else(api_home, tmp_path):
    storage = tmp_path / "storage"
    with Api(api_home, storage=str(storage)) as api:
        whole = api.submit()
        api.service.storage.job("of-another-database").write("code.zip", b"")
    kill_in_mid_upload(api_home, storage)
    with Api(api_home, storage=str(storage)) as api:
        until(lambda: not api.service.storage.names("drafts"))
        assert set(api.service.storage.names("jobs")) == {whole, "of-another-database"}


def test_another_servers_part_is_left_until_it_is_old(api_home, tmp_path, monkeypatch):
    storage = tmp_path / "storage"
    part = kill_in_mid_upload(tmp_path / "other", storage)
    with Api(api_home, storage=str(storage)) as api:
        drafts.tidy(api.service)
        assert part.exists()
        tomorrow = time.time() + 86400
        monkeypatch.setattr(marks, "time", type("Clock", (), {"time": lambda: tomorrow}))
        drafts.tidy(api.service)
        assert not part.parent.exists()


def test_code_stays_when_a_commit_only_seems_to_fail(api, monkeypatch):
    real = submission.jobs.create_job

    def commit_and_lose_the_answer(connection, *arguments, **more):
        real(connection, *arguments, **more)
        connection.commit()
        raise OperationalError("COMMIT", None, OSError("the connection was lost"))

    monkeypatch.setattr(submission.jobs, "create_job", commit_and_lose_the_answer)
    assert api.post_job().status_code == 503
    (job,) = api.http.get("/jobs").json()["items"]
    assert api.stored_code(job["id"]) == {"train.py": SCRIPT}


def test_folders_that_were_in_use_stay_though_a_restored_database_lacks_them(api):
    """Their server died between the commit and the removal of their marks."""
    storage = api.service.storage
    storage.write("sweeps/used/code.zip", b"")
    storage.write("jobs/used/inputs", b"sweeps/used")
    storage.write("jobs/used/attempts/00001", b"")
    storage.write("sweeps/unused/code.zip", b"")
    storage.write("jobs/unused/inputs", b"sweeps/unused")
    for name in ("jobs-used", "sweeps-used", "jobs-unused", "sweeps-unused"):
        storage.write(f"drafts/{name}", b'{"server": "another", "time": 0}')
    drafts.tidy(api.service)
    assert [storage.names(kind) for kind in ("jobs", "sweeps", "drafts")] == [["used"]] * 2 + [[]]
