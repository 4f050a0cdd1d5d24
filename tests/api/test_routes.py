import json
import math
import stat
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from surefoot.protocol.reports import MetricPoint, WorkerInfo
from tests.support.service import Api

pytest_plugins = ["tests.support.servers", "tests.support.service"]


def test_the_api_loads_neither_ray_nor_torch(tmp_path):
    program = (
        "import sys; from surefoot.settings import ServerSettings; "
        "from surefoot_api.app import create_app; "
        "create_app(ServerSettings(home=sys.argv[1])).openapi(); "
        "print({'ray', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path]).strip() == b"set()"
    for secret in ("token", "secret.key"):
        assert stat.S_IMODE((tmp_path / secret).stat().st_mode) == 0o600


def test_every_route_needs_a_token_but_the_probes_and_docs(api):
    stranger = api.client()
    paths = stranger.get(f"{api.url}/openapi.json").json()["paths"]
    guarded = [(m, p) for p, methods in paths.items() for m in methods if p.startswith("/api/")]
    assert len(guarded) >= 20
    for method, path in guarded:
        for headers in ({}, {"Authorization": "Bearer wröng".encode()}):
            response = stranger.request(method, api.url + path, headers=headers)
            assert (response.status_code, response.json()["status"]) == (401, 401)
    assert stranger.get(f"{api.url}/docs").status_code == 200


def test_roles_and_revocation(api):
    ours, theirs = api.client_for("ours", "user"), api.client_for("theirs", "user")
    viewer = api.client_for("wall", "viewer")
    job = api.submit(http=ours)
    for other in (theirs, viewer):
        assert other.get(f"/jobs/{job}").json()["owner"] == "ours"
        assert other.post(f"/jobs/{job}/cancel").status_code == 403
        assert other.patch(f"/jobs/{job}", json={"workers": 2}).status_code == 403
        assert other.delete(f"/jobs/{job}").status_code == 403
        assert other.get("/tokens").status_code == 403
    assert api.post_job(http=viewer).status_code == 403
    assert ours.post("/tokens", json={"name": "boss", "role": "admin"}).status_code == 403
    assert ours.post(f"/jobs/{job}/pause").status_code == 200
    assert api.http.post(f"/jobs/{job}/cancel").status_code == 200
    for taken in ("ours", "admin"):
        assert api.http.post("/tokens", json={"name": taken}).status_code == 409

    token = ours.headers["authorization"].split()[1].encode()
    assert not any(token in file.read_bytes() for file in api.settings.home.glob("surefoot.db*"))
    assert api.http.delete("/tokens/ours").status_code == 204
    assert ours.get("/jobs").status_code == 401


def test_a_configured_token_is_an_admin_too(api_home):
    with Api(api_home, token="configured\n") as api:
        assert api.client("configured").get("/server").json()["caller"]["role"] == "admin"


def test_transitions(api):
    job = api.submit()

    def ask(verb):
        response = api.http.post(f"/jobs/{job}/{verb}")
        return response.json().get("state", response.status_code)

    assert list(map(ask, ["resume", "pause", "pause", "resume"])) == [409, "paused", 409, "queued"]
    assert api.http.delete(f"/jobs/{job}").status_code == 409
    assert list(map(ask, ["cancel", "cancel", "resume"])) == ["cancelled", 409, "queued"]
    api.move(job, "running", workers=[WorkerInfo("w1", "n1", "training", pid=5, gpu="0")])
    pausing = api.http.post(f"/jobs/{job}/pause").json()
    assert (pausing["state"], pausing["wanted"]) == ("running", "paused")
    assert {"id": "w1", "node": "n1", "pid": 5, "gpu": "0"}.items() <= pausing["workers"][0].items()
    api.move(job, "succeeded")
    assert list(map(ask, ["pause", "resume", "cancel"])) == [409, 409, 409]
    assert api.http.delete(f"/jobs/{job}").status_code == 204
    assert ask("resume") == 404 and api.is_empty()


def test_patch(api):
    job = api.submit(workers="2..3", resources={"cpu": 2})

    def patch(**change):
        return api.http.patch(f"/jobs/{job}", json=change)

    spec = patch(workers={"max": 8}, priority=5, resources={"gpu": 1}).json()["spec"]
    assert (spec["workers"], spec["priority"]) == ({"min": 2, "max": 8}, 5)
    assert (spec["resources"]["cpu"], spec["resources"]["gpu"]) == (2, 1)
    assert patch(resources={"cpu": None}).json()["spec"] == spec
    for change, field in [
        ({"workers": {"max": 1}}, "workers"),
        ({"priority": 10**30}, "priority"),
        ({"resources": {"gpus": 1}}, "resources.gpus"),
        ({"seed": 1}, "seed"),
    ]:
        assert patch(**change).json()["errors"][0]["field"] == field
    api.move(job, "running")
    assert patch(workers=4, resources={"cpu": 1}).status_code == 409
    assert api.http.get(f"/jobs/{job}").json()["spec"] == spec
    assert patch(workers=4).json()["spec"]["workers"] == {"min": 4, "max": 4}


def test_lists_and_references(api):
    first, second, other = (api.submit(name=name) for name in ("twin", "twin", "Other 50%"))
    api.move(second, "failed")

    def ids(**params):
        return [job["id"] for job in api.http.get("/jobs", params=params).json()["items"]]

    assert ids() == [other, second, first]
    assert ids(state=["failed", "paused"]) == [second]
    assert ids(search="oTHER 50%") == ids(search=other[2:9]) == [other]
    assert ids(name="twin", sort="created_at") == [first, second]
    assert ids(cursor=api.http.get("/jobs?limit=2").json()["next"]) == [first]
    assert api.http.get("/jobs?cursor=nonsense").status_code == 422
    assert api.http.get("/jobs/Other 50%25").json()["id"] == other
    assert api.http.get(f"/jobs/{first[:7]}").json()["id"] == first
    ambiguous = api.http.post("/jobs/twin/cancel")
    assert ambiguous.status_code == 409 and first in ambiguous.json()["detail"]


def test_log_pages_and_filters(api):
    job = api.submit()
    api.print(job, "a1", "b2", "a3")
    api.print(job, "A4", worker="w2")

    def page(**params):
        found = api.http.get(f"/jobs/{job}/logs", params=params).json()
        return [line["text"] for line in found["items"]], found["next"]

    assert page(limit=2) == (["a1", "b2"], "2")
    assert page(limit=2, cursor="2") == (["a3", "A4"], None)
    assert page(search="a", tail=2) == (["a3", "A4"], None)
    assert page(tail=1, before=3) == (["b2"], None)
    assert page(worker="w2") == (["A4"], None)


def test_metrics_are_valid_json_and_can_be_followed(api):
    job = api.submit()
    values = [0.5, math.nan, math.inf, -math.inf]
    api.record(job, [MetricPoint(9, "loss", *point) for point in enumerate(values)])
    api.record(job, [MetricPoint(9, "sys/rate", 0, 1)])
    response = api.http.get(f"/jobs/{job}/metrics")
    spelled = [0.5, "NaN", "Infinity", "-Infinity"]
    strict = json.loads(response.text, parse_constant=lambda _: None)
    assert strict == {"loss": {"step": [0, 1, 2, 3], "value": spelled}}
    assert api.http.get(f"/jobs/{job}").json()["latest"] == {"loss": "-Infinity", "sys/rate": 1}
    assert list(api.http.get(f"/jobs/{job}/metrics?name=sys/rate").json()) == ["sys/rate"]

    api.record(job, [MetricPoint(10, "loss", 1, 0.25)])
    params = {"cursor": response.headers["surefoot-cursor"], "time": True, "system": True}
    since = api.http.get(f"/jobs/{job}/metrics", params=params).json()
    assert since == {"loss": {"step": [1], "value": [0.25], "time": [10]}}


@pytest.mark.parametrize(
    "storage_url", ["folder", pytest.param("s3", marks=pytest.mark.slow)], indirect=True
)
def test_files_download_in_any_state(api_home, storage_url):
    with Api(api_home, storage=storage_url) as api:
        job = api.submit()
        assert api.http.get(f"/jobs/{job}/artifacts").json() == {"items": [], "next": None}
        name = api.checkpoint(job, 5, artifacts={'plots/"é"\n.html': b"<b>"})
        (artifact,) = api.http.get(f"/jobs/{job}/artifacts").json()["items"]
        download = api.http.get(f"/jobs/{job}/artifacts/plots/%22é%22%0A.html")
        assert download.content == b"<b>" and artifact["sha256"] in download.headers["etag"]
        assert download.headers["content-type"] == "application/octet-stream"
        assert download.headers["content-disposition"].endswith("''%22%C3%A9%22%0A.html")
        (checkpoint,) = api.http.get(f"/jobs/{job}/checkpoints").json()["items"]
        assert (checkpoint["name"], checkpoint["step"], checkpoint["size"]) == (name, 5, 7)
        weights = api.http.get(f"/jobs/{job}/checkpoints/{name}/state.safetensors")
        assert weights.content == b"weights"
        for path in ("artifacts/%2E%2E/code.zip", f"checkpoints/{name}/%2E%2E/%2E%2E/code.zip"):
            assert api.http.get(f"/jobs/{job}/{path}").status_code == 404


def test_readiness_needs_a_fresh_snapshot_and_the_database(api_home, postgres, postgres_url):
    with Api(api_home, database=postgres_url) as api:
        ready, user = f"{api.url}/readyz", api.client_for("someone", "user")
        assert api.client().get(ready).status_code == 503
        api.snapshot(taken=datetime.now(UTC) - timedelta(minutes=5))
        assert api.client().get(ready).status_code == 503
        api.snapshot(gpus=2)
        assert api.client().get(ready).status_code == 200
        assert user.get("/cluster").json()["nodes"][0]["gpus"] == 2
        postgres.stop()
        try:
            assert [user.get(path).status_code for path in (ready, "/jobs")] == [503, 503]
            assert api.client().get(f"{api.url}/healthz").status_code == 200
        finally:
            postgres.start()
        assert user.get("/jobs").status_code == 200
