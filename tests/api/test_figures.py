"""What the API counts, finds and packs for the dashboard."""

import io
import zipfile

import httpx2
import pytest

from surefoot.checkpoints import catalog
from surefoot.protocol.reports import Event, MetricPoint
from tests.support.service import Api, zip_of

pytest_plugins = ["tests.support.servers", "tests.support.service"]


@pytest.fixture
def on_each(api_home, database_url):
    with Api(api_home, database=database_url) as api:
        yield api


def test_a_rollback_is_counted_and_takes_its_steps_out_of_every_figure(on_each):
    api, job = on_each, on_each.submit()

    def points(steps, value, name="train/loss"):
        return [MetricPoint(step, name, step, value) for step in steps]

    rollback = Event(0, "rollback", "Back.", data={"steps": 469, "to": 300})
    api.record(job, [*points([10, 700], 5, "val/loss"), *points([400], 1, "late")])
    api.record(job, [*points(range(769), 1), rollback, *points([300, 301], 2)])
    api.record(job, [Event(0, "recovered", "On.", data={"seconds": 1.5, "steps_redone": 469})])
    found = api.http.get(f"/jobs/{job}").json()
    assert [found[key] for key in ("recoveries", "steps_redone", "seconds_lost")] == [1, 469, 1.5]
    assert (found["latest"], found["loss_name"]) == ({"val/loss": 5, "train/loss": 2}, "train/loss")
    rows = api.http.get(f"/jobs/{job}/export/metrics.csv").text.splitlines()[1:]
    assert [int(row.split(",")[1]) for row in rows] == [*range(302), 10]
    (curve,) = api.http.get(f"/jobs/{job}/metrics/curves?name=train/loss").json()["items"]
    assert [part["step"] for part in curve["undone"]] == [list(range(301, 769))]


def test_jobs_are_found_by_words_owner_and_id_and_sorted_in_any_case(on_each):
    api, ada = on_each, on_each.client_for("Zoe", "user")
    ids = [api.submit(name=name) for name in ("beta run", "Gamma run", "Alpha")]
    api.submit(name="delta", http=ada)

    def names(**query):
        page = api.http.get("/jobs", params={"sort": "name", **query}).json()
        following = names(**query | {"cursor": page["next"], "offset": 0}) if page["next"] else []
        return [job["name"] for job in page["items"]] + following

    assert names(limit=1) == ["Alpha", "beta run", "delta", "Gamma run"]
    assert names(offset=2, limit=1) == ["delta", "Gamma run"]
    assert names(search="RUN  gamma") == names(id=[ids[1], "gone"]) == ["Gamma run"]
    assert names(search="zoe del") == ["delta"]
    assert api.http.get("/owners").json()["items"] == ["admin", "Zoe"]


def test_a_search_of_the_log_reads_past_colour_codes_and_its_download_follows_it(on_each):
    api, job = on_each, on_each.submit()
    api.print(job, "loss \x1b[1;31mrose\x1b[0m", "loss fell", "31m")
    api.print(job, "loss rose too", worker="w2")

    def found(**query):
        return [
            line["id"] for line in api.http.get(f"/jobs/{job}/logs", params=query).json()["items"]
        ]

    assert (found(search="LOSS ROSE"), found(search="31m")) == ([1, 4], [3])
    saved = api.http.get(f"/jobs/{job}/export/logs.txt?search=loss rose&worker=w2").text
    assert saved.endswith("[w2] loss rose too\n") and saved.count("\n") == 1


@pytest.mark.parametrize(
    ("spec", "line"),
    [
        ("# workers: 1..2\nentrypoint: train.py\nworkers: 4..2", 3),
        ("params:\n  seed: 1\nentrypoint: train.py\nseed: x", 4),
        ("entrypoint: train.py\nresources:\n  labels:\n    a: b\n    c.d: [1]", 5),
        ('{\r\n\t"entrypoint": "train.py",\r\n\t"priority": "line 1"\r\n}', 3),
        ("entrypoint: train.py\nseed: 1\nseed: 2", 3),
        ("\ufeffname: a\n\nentrypoint: absent.py", 3),
        ("entrypoint: train.py\n\tseed: 1", 2),
        ("seed: 1", None),
    ],
)
def test_an_error_in_a_spec_has_its_line(api, spec, line):
    files = {"spec": spec.encode(), "code": ("train.py", b"")}
    assert api.http.post("/jobs", files=files).json()["errors"][0].get("line") == line


def test_a_checkpoint_is_one_zip_which_breaks_off_if_it_is_damaged(api):
    name = api.checkpoint(job := api.submit(), 7, weights=b"w" * 3_000_000)
    with zipfile.ZipFile(io.BytesIO(api.http.get(f"/jobs/{job}/checkpoints/{name}").content)) as it:
        assert {n: it.read(n) for n in it.namelist()} == {"state.safetensors": b"w" * 3_000_000}
    assert api.http.get(f"/jobs/{job}/checkpoints/0").status_code == 404
    api.service.storage.job(job).write(f"shared/{name}-weights", b"other")
    with pytest.raises(httpx2.RemoteProtocolError):
        api.http.get(f"/jobs/{job}/checkpoints/{name}")


def test_a_checkpoint_with_a_secret_is_its_owners(api):
    job = api.submit(secrets=["KEY"], form={"secrets": '{"KEY": "hush-hush-hush"}'})
    route = f"/jobs/{job}/checkpoints/{api.checkpoint(job, 1, weights=b'a hush-hush-hush')}"
    assert api.client_for("wall", "viewer").get(route).status_code == 403
    assert api.http.get(route).status_code == 200


def test_a_download_of_many_files_reads_their_list_once(api, monkeypatch):
    job, reads, read = api.submit(), [], catalog.list_artifacts
    monkeypatch.setattr(catalog, "list_artifacts", lambda it: reads.append(it) or read(it))
    api.checkpoint(job, 1, artifacts={name: name.encode() for name in "abc"})
    assert [api.http.get(f"/jobs/{job}/artifacts/{name}").text for name in "abc"] == [*"abc"]
    assert len(reads) == 1
    api.checkpoint(job, 2, artifacts={"a": b"new"})
    assert api.http.get(f"/jobs/{job}/artifacts/a").text == "new"
    assert api.http.get(f"/jobs/{job}/artifacts/b").status_code == 404


def test_files_of_code_have_one_fingerprint_if_they_are_alike(api):
    def listed(**files):
        job = api.submit(code=("code.zip", zip_of({f"{k}.py": v for k, v in files.items()})))
        items = api.http.get(f"/jobs/{job}/code").json()["items"]
        return {file["path"]: file["fingerprint"] for file in items}

    first, second = listed(train="a", model="b"), listed(model="c", train="a")
    assert first["train.py"] == second["train.py"] and first["model.py"] != second["model.py"]
