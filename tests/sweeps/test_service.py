"""Sweeps on real servers and databases. The tests stand in for the controller."""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import fsspec
import pytest

from surefoot import Client
from surefoot.checkpoints import catalog
from surefoot.client import ClientError
from surefoot.protocol.reports import Event, MetricPoint
from surefoot.sweeps import driver
from tests.support.service import SCRIPT, Api
from tests.support.verbs import as_json, cli

pytest_plugins = ["tests.support.servers", "tests.support.service"]

GRID = {"method": "grid", "params": {"x": [1, 2, 3, 4]}, "parallel": 2}


@pytest.fixture(autouse=True)
def quick_turns(monkeypatch):
    monkeypatch.setattr(driver, "INTERVAL", 0.02)


def log(api, trial, value, step=10):
    api.record(trial["job_id"], [MetricPoint(time.time(), "loss", step, value)])


def finish(api, trial, value):
    log(api, trial, value)
    api.move(trial["job_id"], "succeeded", step=11, gpu_seconds=5)


def states(sweep):
    return [trial["state"] for trial in sweep["trials"]]


def ended(sweep):
    return sweep["state"] != "running"


@pytest.mark.parametrize(
    ("database_url", "storage_url"),
    [("sqlite", "folder"), pytest.param("postgres", "s3", marks=pytest.mark.slow)],
    indirect=True,
)
def test_trials_are_ordinary_jobs_and_the_sweep_outlives_its_server(
    api_home, database_url, storage_url
):
    with Api(api_home, database=database_url, storage=storage_url) as api:
        source = api.submit()
        api.checkpoint(source, 5, artifacts={"notes.txt": b"notes"})
        sweep_id = api.submit_sweep(
            {**GRID, "params": {"opt.lr": [1, 2, 3, 4]}},
            name="tune",
            params={"opt": {"lr": 0, "beta": 0.9}},
            secrets=["TOKEN"],
            form={"secrets": json.dumps({"TOKEN": "hush"})},
            start_from=source,
        )
        first, second = api.trials(sweep_id, 2)
        api.http.post(f"/jobs/{source}/cancel")
        assert api.http.delete(f"/jobs/{source}").status_code == 204
        api.stop()
        finish(api, first, 0.5)  # while no server is up
        api.start()
        third = api.trials(sweep_id, 3)[2]

        job = api.http.get("/jobs/tune-2").json()
        assert (job["id"], job["sweep_id"], job["state"]) == (third["job_id"], sweep_id, "queued")
        assert job["spec"]["params"] == {"opt": {"lr": third["params"]["opt.lr"], "beta": 0.9}}
        assert job["spec"]["search"] is None and api.stored_code(job["id"]) == {"train.py": SCRIPT}
        folder = api.service.storage.job(job["id"])
        inputs = catalog.inputs_of(api.service.storage, job["id"])
        start = catalog.read_manifest(inputs, catalog.START)
        assert inputs.read("start/state.safetensors") == b"weights"
        files, root = fsspec.url_to_fs(storage_url, use_listings_cache=False)
        names = [path.rpartition("/")[2] for path in files.find(root)]
        assert (names.count("code.zip"), names.count("state.safetensors")) == (1, 1)
        assert folder.read(start.artifacts["notes.txt"].location) == b"notes"
        with api.service.database.read() as connection:
            assert api.service.vault.read(connection, job["id"]) == {"TOKEN": "hush"}

        assert api.http.delete(f"/jobs/{first['job_id']}").status_code == 204
        finish(api, second, math.nan)
        finish(api, third, 0.75)
        api.move(api.trials(sweep_id, 4)[3]["job_id"], "failed", "Out of memory")
        sweep = api.sweep("tune", ended)
        assert (sweep["state"], sweep["counts"]) == ("succeeded", {"succeeded": 3, "failed": 1})
        assert sweep["reason"] == "Trial 0 is the best of 4, with loss 0.5"
        assert (sweep["best"]["job_id"], sweep["gpu_seconds"]) == (None, 15)
        assert [trial["value"] for trial in sweep["trials"]] == [0.5, "NaN", 0.75, None]
        assert sorted(trial["params"]["opt.lr"] for trial in sweep["trials"]) == [1, 2, 3, 4]
        curves = api.http.get("/sweeps/tune/curves").json()["items"]
        assert [curve["value"] for curve in curves] == [[0.5], ["NaN"], [0.75], []]
        assert "hush" not in json.dumps(sweep)

        # A trial that is resumed by hand can still win.
        last = sweep["trials"][3]
        api.http.post(f"/jobs/{last['job_id']}/resume")
        api.sweep("tune", lambda sweep: states(sweep)[3] == "queued")
        assert api.http.delete("/sweeps/tune").status_code == 409
        finish(api, last, 0.25)
        assert "Trial 3 is" in api.sweep("tune", lambda s: s["best"]["number"] == 3)["reason"]

        assert api.http.delete("/sweeps/tune").status_code == 204
        assert api.http.get("/jobs").json()["total"] == 0
        assert set(files.find(root)) <= {root}  # SeaweedFS lists an emptied folder as itself


@pytest.mark.parametrize(
    "database_url", ["postgres", pytest.param("sqlite", marks=pytest.mark.slow)], indirect=True
)
def test_two_servers_never_double_a_trial(tmp_path, database_url, monkeypatch):
    shared = {"database": database_url, "storage": str(tmp_path / "storage")}
    copy, copies = driver._fill_trial_folder, []

    def slow_copy(*arguments):  # long enough that both servers go for the same trial
        copies.append(copy(*arguments))
        time.sleep(0.1)

    monkeypatch.setattr(driver, "_fill_trial_folder", slow_copy)
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = [stack.enter_context(Api(tmp_path / name, **shared)) for name in "ab"]
        search = {**GRID, "params": {"x": list(range(8))}, "parallel": 3}
        sent = [
            pool.submit(api.submit_sweep, search, headers={"Idempotency-Key": "once"})
            for api in servers
        ]
        (sweep_id,) = {future.result() for future in sent}
        for number in range(8):
            api = servers[number % 2]
            trials = api.trials(sweep_id, min(8, number + 3))
            assert len(trials) == min(8, number + 3)
            finish(api, trials[number], number)
        sweep = api.sweep(sweep_id, ended)
        assert sorted(trial["params"]["x"] for trial in sweep["trials"]) == list(range(8))
        assert api.http.get("/jobs").json()["total"] == 8 < len(copies)
    assert api.service.storage.names("jobs") == sorted(t["job_id"] for t in sweep["trials"])


def test_a_poor_trial_is_stopped_once_and_makes_room(api):
    rule = {"early_stopping": {"min_trials": 2}, "parallel": 3}
    sweep_id = api.submit_sweep({**GRID, **rule})
    good, fair, poor = api.trials(sweep_id, 3)
    for trial, value in ((good, 1), (fair, 2), (poor, 9)):
        api.move(trial["job_id"], "running", step=11, total_steps=100)
        log(api, trial, value)
    api.sweep(sweep_id, lambda _: wanted(api, poor) == "cancelled")
    assert wanted(api, good) == wanted(api, fair) == "running"
    assert len(api.sweep(sweep_id)["trials"]) == 3  # its workers have not left yet
    api.move(poor["job_id"], "cancelled")
    stopped = api.trials(sweep_id, 4)[2]
    assert stopped["state"] == "stopped" and "its best loss, 9, was not" in stopped["reason"]

    api.http.post(f"/jobs/{poor['job_id']}/resume")
    api.move(poor["job_id"], "running")
    log(api, poor, 10)
    api.sweep(sweep_id, lambda sweep: sweep["trials"][2]["value"] == 10)
    assert wanted(api, poor) == "running"


def wanted(api, trial):
    return api.http.get(f"/jobs/{trial['job_id']}").json()["wanted"]


def test_cancel_and_resume_take_along_only_the_trials_under_way(api):
    sweep_id = api.submit_sweep(GRID)
    unwanted, running = api.trials(sweep_id, 2)
    api.move(running["job_id"], "running")
    api.http.post(f"/jobs/{unwanted['job_id']}/cancel")
    api.trials(sweep_id, 3)
    route = f"/sweeps/{sweep_id}"
    assert api.http.post(f"{route}/resume").status_code == 409
    assert api.http.delete(route).status_code == 409
    assert api.http.post(f"{route}/cancel").json()["state"] == "cancelled"
    assert api.http.post(f"{route}/cancel").status_code == 409
    assert "still stopping" in api.http.post(f"{route}/resume").json()["detail"]
    api.move(running["job_id"], "cancelled")
    api.sweep(sweep_id, lambda sweep: states(sweep) == ["cancelled"] * 3)
    assert api.http.post(f"{route}/resume").json()["finished_at"] is None
    api.sweep(sweep_id, lambda sweep: states(sweep) == ["cancelled", "queued", "queued"])
    finish(api, running, 1)
    api.trials(sweep_id, 4)


def test_a_misspelt_metric_ends_the_sweep_at_its_first_trial(api):
    sweep_id = api.submit_sweep({**GRID, "metric": "los"})
    finish(api, api.trials(sweep_id, 2)[0], 1)
    sweep = api.sweep(sweep_id, lambda sweep: states(sweep) == ["succeeded", "cancelled"])
    assert sweep["state"] == "failed" and "without logging los" in sweep["reason"]


def test_a_storage_outage_holds_the_sweep_up_and_says_so(api):
    sweep_id = api.submit_sweep({**GRID, "parallel": 1})
    (first,) = api.trials(sweep_id, 1)
    folder = api.service.storage.local_path / "sweeps"
    folder.rename(folder.with_name("away"))
    finish(api, first, 1)
    api.sweep(sweep_id, lambda sweep: sweep["reason"].startswith("Cannot launch"))
    folder.with_name("away").rename(folder)
    sweep = api.sweep(sweep_id, lambda sweep: len(sweep["trials"]) == 2)
    assert sweep["reason"] == "Trials ended: 1 of 4"


@pytest.mark.slow
def test_a_sweep_goes_on_after_a_database_outage(api_home, postgres, postgres_url):
    with Api(api_home, database=postgres_url) as api:
        sweep_id = api.submit_sweep({**GRID, "parallel": 1})
        (first,) = api.trials(sweep_id, 1)
        postgres.stop()
        try:
            assert api.http.get(f"/sweeps/{sweep_id}").status_code == 503
        finally:
            postgres.start()
        finish(api, first, 1)
        assert len(api.trials(sweep_id, 2)) == 2


def test_roles_pages_and_the_wrong_route(api):
    with api.client_for("ann", "user") as ann, api.client_for("vic", "viewer") as vic:
        ids = [api.submit_sweep(GRID, http=http, name="a/b") for http in (api.http, ann, ann)]
        assert api.post_sweep(GRID, http=vic).status_code == 403
        for action in ("cancel", "resume"):
            assert ann.post(f"/sweeps/{ids[0]}/{action}").status_code == 403
        assert ann.delete(f"/sweeps/{ids[0]}").status_code == 403
        assert ann.post(f"/jobs/{api.trials(ids[1], 1)[0]['job_id']}/pause").status_code == 200
        page = vic.get("/sweeps?limit=2").json()
        rest = vic.get("/sweeps", params={"cursor": page["next"]}).json()
    assert [sweep["id"] for sweep in page["items"] + rest["items"]] == ids[::-1]
    assert rest["next"] is None and api.http.get("/sweeps/none").status_code == 404
    with Client() as client, pytest.raises(ClientError, match="several sweeps"):
        client.sweep("a/b")
    refused = api.post_job(search={"metric": "loss", "goal": "min", **GRID})
    assert refused.status_code == 422 and "/sweeps" in refused.json()["detail"]
    form = {"data": {"spec": "entrypoint: train.py"}, "files": {"code": ("train.py", SCRIPT)}}
    assert api.http.post("/sweeps", **form).json()["errors"][0]["field"] == "search"


def test_the_verbs(api, tmp_path):
    spec = tmp_path / "code" / "job.yaml"
    spec.parent.mkdir()
    spec.with_name("train.py").touch()
    spec.write_text(
        "name: tune\nentrypoint: train.py\n"
        "search: {metric: loss, goal: min, params: {'[bold]x': [1, 2]}}\n"
    )
    assert "No sweeps" in cli("sweep", "list").stderr
    sweep_id = cli("submit", spec, "-d", "--set", "search.parallel=1").stdout.strip()
    assert "still running" in cli("sweep", "wait", "tune", "--timeout", "0", code=5).stderr
    assert "That is a sweep" in cli("wait", sweep_id, code=1).stderr
    assert "is cancelled" in cli("sweep", "cancel", sweep_id[:4]).stdout
    cli("sweep", "wait", "tune", code=4)
    assert as_json("sweep", "resume", "tune")["state"] == "running"
    for number in range(2):
        finish(api, api.trials(sweep_id, number + 1)[number], 0.5 - number / 4)
    api.sweep(sweep_id, ended)
    assert "Best: trial 1" in cli("sweep", "wait", "tune").stderr
    shown = cli("sweep", "status", "tune").stdout
    assert "loss 0.25" in shown and "loss  [bold]x" in shown
    assert "2/2" in cli("sweep", "list").stdout
    with Client() as client:
        assert [curve["value"] for curve in client.sweep_curves("tune")] == [[0.5], [0.25]]
        with pytest.raises(ClientError, match="submit_sweep"):
            client.submit(spec)
    cli("sweep", "delete", "tune", input="n\n", code=1)
    cli("sweep", "delete", "tune", "--yes")
    assert as_json("sweep", "list") == [] and api.is_empty()


def test_a_sweep_stops_at_the_first_trial_that_never_read_a_searched_param(api):
    sweep_id = api.submit_sweep({**GRID, "params": {"opt.lr": [1, 2, 3, 4]}})
    first, second = api.trials(sweep_id, 2)
    for trial, name in [(first, "op"), (second, "opt")]:
        api.record(trial["job_id"], [Event(1, "params_unread", "", data={"names": [name]})])
    finish(api, first, 1)
    api.trials(sweep_id, 3)
    finish(api, second, 1)
    sweep = api.sweep(sweep_id, lambda it: states(it) == ["succeeded", "succeeded", "cancelled"])
    assert sweep["state"] == "failed" and sweep["reason"].startswith("Trial 1 never read opt.lr")
