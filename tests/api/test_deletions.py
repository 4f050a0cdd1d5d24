"""Deleting a job or a sweep while the storage, the database or the server fails."""

import os
from contextlib import contextmanager

import pytest
from sqlalchemy.exc import OperationalError

from surefoot.storage import Storage
from surefoot.store import steering, sweeps
from surefoot.sweeps import driver
from surefoot_harness.waiting import until

pytest_plugins = ["tests.support.service"]


@pytest.fixture(autouse=True)
def quick_turns(monkeypatch):
    monkeypatch.setattr(driver, "INTERVAL", 0.02)
    monkeypatch.setattr(driver, "TIDY_EVERY", 0)


@pytest.fixture(params=["job", "sweep"])
def route(request, api):
    """Of a finished job, or of a finished sweep with two trials."""
    if request.param == "job":
        route = f"/jobs/{api.submit()}"
    else:
        sweep_id = api.submit_sweep({"method": "grid", "params": {"x": [1, 2]}})
        api.trials(sweep_id, 2)
        route = f"/sweeps/{sweep_id}"
    assert api.http.post(f"{route}/cancel").status_code == 200
    until(lambda: not api.service.storage.names("drafts"))
    return route


def files(api):
    tree = os.walk(api.service.storage.local_path)
    return sorted(f"{folder}/{name}" for folder, _, names in tree for name in names)


def fail(*_):
    raise OSError("no answer")


@contextmanager
def lost_mount(root):
    root.rename(away := root.with_name("away"))
    root.mkdir()
    yield
    root.rmdir()
    away.rename(root)


@contextmanager
def outage(_):
    with pytest.MonkeyPatch.context() as patch:
        for method in ("write", "remove", "names", "exists"):
            patch.setattr(Storage, method, fail)
        yield


@pytest.mark.parametrize("trouble", [lost_mount, outage])
def test_nothing_is_deleted_while_the_storage_is_down(api, route, trouble):
    before = files(api)
    with trouble(api.service.storage.local_path):
        assert api.http.delete(route).status_code == 503
    assert api.http.get(route).status_code == 200 and files(api) == before
    assert api.http.delete(route).status_code == 204 and not files(api)


def test_files_that_the_server_could_not_remove_go_after_its_restart(api, route, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Storage, "remove", fail)
        assert api.http.delete(route).status_code == 204
        api.stop()
    assert files(api)
    api.start()
    until(lambda: not files(api), timeout=20)
    assert api.http.get(route).status_code == 404


@pytest.mark.parametrize("committed", [False, True])
def test_the_files_follow_the_rows_when_the_database_fails(api, route, monkeypatch, committed):
    before = files(api)
    module, name = (steering, "delete") if "/jobs/" in route else (sweeps, "delete_sweep")
    real = getattr(module, name)

    def lose_the_connection(connection, *arguments):
        real(connection, *arguments)
        if committed:
            connection.commit()
        raise OperationalError("COMMIT", None, OSError("the connection was lost"))

    monkeypatch.setattr(module, name, lose_the_connection)
    assert api.http.delete(route).status_code == 503
    assert api.http.get(route).status_code == (404 if committed else 200)
    assert files(api) == ([] if committed else before)


def test_a_deletion_that_never_reached_the_database_is_dropped(api, route, monkeypatch):
    before, write = files(api), Storage.write
    with monkeypatch.context() as patch:  # leaves what a server killed at that point would
        patch.setattr(Storage, "write", lambda *arguments: fail(write(*arguments)))
        assert api.http.delete(route).status_code == 503
        api.stop()
    assert files(api) != before
    api.start()
    until(lambda: files(api) == before, timeout=20)
    assert api.http.get(route).status_code == 200


def test_a_job_whose_files_are_already_gone_can_be_deleted(api, route):
    api.service.storage.remove(route.removeprefix("/"))
    assert api.http.delete(route).status_code == 204 and not files(api)
