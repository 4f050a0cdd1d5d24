"""Who gets to see credentials."""

import json
import os
import stat

import pytest

from surefoot import credentials
from surefoot.protocol.reports import Event
from surefoot.store.jobs import get_job
from tests.support.service import Api

pytest_plugins = ["tests.support.service"]

INDEX = "https://deploy:p%40ssw0rd@packages.example.com/simple"
MASKED = "https://deploy:***@packages.example.com/simple"
ENV = {"WANDB_API_KEY": "wandb-key", "NOTE": "private-note", "PIP_INDEX_URL": INDEX}
SPEC = {
    "env": ENV,
    "entrypoint": f"train.py --from {INDEX}",
    "pip": ["git+https://p%40ssw0rd@git.example.com/a.git"],
    "params": {"mirrors": [INDEX]},
}


@pytest.fixture
def people(api):
    roles = {"owner": "user", "other": "user", "viewer": "viewer"}
    return {"admin": api.http} | {name: api.client_for(name, role) for name, role in roles.items()}


def test_env_is_for_the_owner_and_admins_and_a_urls_password_for_nobody(api, people):
    job = api.submit(http=people["owner"], **SPEC)
    search = {"params": {"url": [INDEX, "none"]}, "method": "grid", "parallel": 2}
    sweep = api.submit_sweep(search, http=people["owner"], **SPEC)
    api.trials(sweep, 2)
    api.record(job, [Event(0.0, "warning", f"Cannot reach {INDEX}")])
    api.move(job, "failed", f"Cannot reach {INDEX}", error=f"OSError: {INDEX}")
    with_spec = ["/jobs", f"/jobs/{job}", f"/jobs/{job}/stream", f"/jobs/{job}/export/spec.yaml"]
    with_spec += ["/sweeps", f"/sweeps/{sweep}"]
    for name, http in people.items():
        for route in [*with_spec, f"/jobs/{job}/events", f"/sweeps/{sweep}/curves"]:
            text = http.get(route).raise_for_status().text
            assert "ssw0rd" not in text, (name, route)
            shown = name in ("owner", "admin") and route in with_spec
            assert ("wandb-key" in text, "private-note" in text) == (shown, shown), (name, route)
    assert people["viewer"].get(f"/jobs/{job}").json()["spec"]["env"] == dict.fromkeys(ENV, "***")
    assert api.http.get(f"/jobs/{job}").json()["spec"]["env"]["PIP_INDEX_URL"] == MASKED
    assert "ssw0rd" not in api.post_job(timeout=INDEX).text


def test_a_change_keeps_the_real_values_and_a_masked_spec_is_not_run(api, people):
    job = api.submit(**SPEC)
    assert "ssw0rd" not in api.http.patch(f"/jobs/{job}", json={"priority": 2}).text
    with api.service.database.read() as connection:
        assert get_job(connection, job).spec.env == ENV
    for name, field in [("admin", "pip"), ("viewer", "env.NOTE")]:
        refused = api.post_job(**people[name].get(f"/jobs/{job}").json()["spec"])
        assert field in [error["field"] for error in refused.json()["errors"]]
        assert "put the value back" in refused.text


def test_a_file_that_holds_a_secret_is_for_the_owner_and_admins(api, people, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-servers-own")
    secret = 'hun"ter2'
    form = {"secrets": json.dumps({"HF_TOKEN": secret})}
    job = api.submit(http=people["owner"], secrets=["HF_TOKEN"], form=form, env=ENV)
    private = {
        "config.json": json.dumps({"token": secret}).encode(),
        "wide.txt": secret.encode("utf-16"),
        "long.log": b"." * (4 * 2**20 - 3) + secret.encode(),
        "env.txt": b"WANDB_API_KEY=wandb-key",
        "server.txt": b"the-servers-own",
    }
    name = api.checkpoint(job, 1, secret.encode(), private | {"loss.csv": b"1,2"})
    routes = {f"artifacts/{path}": data for path, data in private.items()}
    routes[f"checkpoints/{name}/state.safetensors"] = secret.encode()
    for who, http in people.items():
        assert http.get(f"/jobs/{job}/artifacts/loss.csv").content == b"1,2"
        for route, data in routes.items():
            response = http.get(f"/jobs/{job}/{route}")
            if who in ("owner", "admin"):
                assert response.content == data
            else:
                assert response.status_code == 403 and "holds a secret" in response.text


def test_the_home_folder_is_private_whatever_its_mode_and_the_umask(api_home):
    api_home.mkdir()
    api_home.chmod(0o755)
    before = os.umask(0)
    try:
        with Api(api_home) as api:
            api.checkpoint(api.submit(), 1)
            modes = {path: stat.S_IMODE(path.stat().st_mode) for path in api_home.rglob("*")}
    finally:
        os.umask(before)
    assert {"surefoot.db", "surefoot.db-wal", "code.zip"} <= {path.name for path in modes}
    assert [path for path, mode in modes.items() if mode & 0o077] == []


def test_what_an_earlier_server_left_open_is_closed(api_home):
    with Api(api_home):
        left = [api_home / "surefoot.db", api_home / "storage"]
    for path in left:
        path.chmod(0o755)
    with Api(api_home):
        assert [path.stat().st_mode & 0o077 for path in left] == [0, 0]


@pytest.mark.parametrize(
    ("name", "value", "found"),
    [
        ("AWS_SECRET_ACCESS_KEY", "abcd/efgh", ["abcd/efgh"]),
        ("PGPASSWORD", "hunter2", ["hunter2"]),
        ("DATABASE_URL", "postgresql://me:hunter2@db/x", ["hunter2"]),
        ("HF_TOKEN_PATH", "/run/token", []),
        ("TOKENIZERS_PARALLELISM", "false", []),
        ("MAX_TOKEN", "2048", []),
        ("SOURCE", "ssh://git@git.example.com:22/a@main", []),
    ],
)
def test_which_variables_hold_credentials(name, value, found):
    assert sorted(set(credentials.in_variable(name, value))) == found
