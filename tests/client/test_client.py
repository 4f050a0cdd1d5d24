import math
import os

import pytest

from surefoot import Client
from surefoot.client import ApiError, ClientError, Unreachable
from surefoot.protocol.reports import MetricPoint
from tests.support.folders import write
from tests.support.service import SCRIPT, Api

pytest_plugins = ["tests.support.service"]


def test_a_folder_is_uploaded_as_git_sees_it(api, tmp_path):
    repository = write(tmp_path / "repo", {".git/HEAD": "", ".gitignore": "*.pt\n", "lib/a.py": ""})
    kept = {
        "job.yaml": "entrypoint: train.py\nparams: {lr: 1}",
        "train.py": "",
        ".gitignore": "\ufeffdata/\r\n/top.txt\r\n*.log\r\n",
        ".surefootignore": "notes.md\n",
        "sub/.gitignore": "!keep.log\n",
        "sub/keep.log": "",
        "sub/top.txt": "",
    }
    left = ["w.pt", "data/x", "top.txt", "sub/x.log", "notes.md", "env/pyvenv.cfg", "__pycache__/x"]
    project = write(repository / "project", kept | dict.fromkeys(left, ""))
    (project / "lib").symlink_to("../lib")
    (project / "circle").symlink_to(".")
    (project / "dangling").symlink_to("nowhere")
    os.utime(project / "train.py", (0, 0))  # before the zip format's first date
    job = Client().submit(project / "job.yaml", overrides=["params.lr=1e-4"])
    assert set(api.stored_code(job["id"])) == {*kept, "lib/a.py"}
    assert job["spec"]["params"] == {"lr": 1e-4}


def test_a_folder_that_its_repository_ignores_is_still_uploaded(api, tmp_path):
    write(tmp_path / "repo", {".git/HEAD": "", ".gitignore": "*\n", "scratch/train.py": ""})
    job = Client().submit({"entrypoint": "train.py"}, tmp_path / "repo" / "scratch")
    assert list(api.stored_code(job["id"])) == ["train.py"]


def test_mistakes_are_caught_before_the_upload(api_home, tmp_path):
    project = write(
        tmp_path / "p", {"a.py": "", "b.py": "", ".gitignore": "b.py", "x.csv": "0" * 99}
    )
    with Api(api_home, max_unpacked_bytes=200) as api:
        for spec, message in [
            (
                {"entrypoint": "b.py"},
                r"b.py was left out of the upload, as it matches `b.py` in .gitignore:1",
            ),
            ({"entrypoint": "c.py"}, "c.py is not in"),
            ({"entrypoint": "a.py", "secrets": ["UNSET_SECRET"]}, "UNSET_SECRET is not set"),
        ]:
            with pytest.raises(ClientError, match=message):
                Client().submit(spec, project)
        write(project, {"big.csv": "0" * 300})
        with pytest.raises(ClientError, match=r"Largest: big\.csv"):
            Client().submit({"entrypoint": "a.py"}, project)
        assert api.is_empty()


def test_a_download_replaces_no_other_file_unless_told_to(api, tmp_path):
    job = api.submit()
    api.checkpoint(job, 1, artifacts={"a.txt": b"new", "model.pt": b"new"})
    folder = write(tmp_path / "out", {"model.pt": "old"})
    with pytest.raises(ClientError, match=r"in the way: .*model\.pt.*overwrite=True"):
        Client().download(job, folder)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"model.pt": "old"}
    assert len(Client().download(job, folder, overwrite=True)) == 2
    assert (folder / "model.pt").read_text() == "new"
    assert len(Client().download(job, folder)) == 2  # the same files are not in the way
    write(folder, {"state.safetensors": "mine"})
    with pytest.raises(ClientError, match="in the way"):
        Client().download(job, folder, checkpoint="latest")


def test_overrides_may_be_a_dict(api, tmp_path):
    write(tmp_path, ["train.py"])
    job = Client().submit({"entrypoint": "train.py"}, tmp_path / "train.py", {"params.a.b": [1]})
    assert job["spec"]["params"] == {"a": {"b": [1]}}


def test_secrets_come_from_the_environment(api, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    (tmp_path / "train.py").write_bytes(SCRIPT)
    job = Client().submit({"entrypoint": "train.py", "secrets": "HF_TOKEN"}, tmp_path / "train.py")
    with api.service.database.read() as connection:
        assert api.service.vault.read(connection, job["id"]) == {"HF_TOKEN": "hunter2"}


def test_the_local_token_goes_only_to_the_local_server(api, tmp_path, monkeypatch):
    with Api(tmp_path / "other") as other:
        monkeypatch.setenv("HTTP_PROXY", other.url)
        assert Client(f"{api.url}/").jobs() == []
        monkeypatch.setenv("SUREFOOT_URL", other.url)
        with pytest.raises(ClientError, match="Set SUREFOOT_TOKEN"):
            Client()
        monkeypatch.setenv("SUREFOOT_TOKEN", other.settings.home_token())
        assert Client().jobs() == []
    with pytest.raises(Unreachable):
        Client().jobs()


def test_any_name_finds_its_job(api):
    for name in ("a/b", "..", "50% <b>?#x", "é\\"):
        job = api.submit(name=name)
        assert Client().job(name)["id"] == job
    with pytest.raises(ApiError) as error:
        Client().job("absent")
    assert error.value.status == 404


def test_following_survives_a_restart_on_another_port(api):
    job = api.submit()
    api.print(job, "old", "before")
    lines = Client().logs(job, follow=True, tail=1)
    assert next(lines)["text"] == "before"
    api.print(job, "streamed")
    assert next(lines)["text"] == "streamed"
    api.stop()
    api.print(job, "while down")
    api.start()
    api.print(job, "after")
    api.move(job, "succeeded")
    assert [line["text"] for line in lines] == ["while down", "after"]


def test_following_gives_up_in_the_end(api):
    events = Client(patience=0).events(api.submit(), follow=True)
    assert next(events)["kind"] == "state"
    api.stop()
    with pytest.raises(Unreachable):
        next(events)


def test_wait_and_metrics(api):
    job, client = api.submit(), Client()
    with pytest.raises(TimeoutError, match="still queued"):
        client.wait(job, timeout=0)
    api.record(job, [MetricPoint(0, "loss", 0, -math.inf), MetricPoint(0, "lr", 0, 1)])
    api.move(job, "running")
    assert client.wait(job, until="running")["state"] == "running"
    assert client.metrics(job, "loss") == {"loss": {"step": [0], "value": [-math.inf]}}


def test_downloads_are_checked(api, tmp_path):
    job, client, out = api.submit(), Client(), tmp_path / "out"
    name = api.checkpoint(job, 1, artifacts={"a b#?.txt": b"1", "plots/x": b"2", "plots2": b"3"})
    assert [path.read_bytes() for path in client.download(job, out)] == [b"1", b"2", b"3"]
    assert client.download(job, out, "plots") == [out / "plots" / "x"]
    assert client.download(job, out, checkpoint="latest")[0].read_bytes() == b"weights"

    api.service.storage.job(job).write(f"blobs/{name}-1", b"9")
    with pytest.raises(ClientError, match="checksum"):
        client.download(job, out, "plots")
    assert [(path.name, path.read_bytes()) for path in (out / "plots").iterdir()] == [("x", b"2")]
    api.checkpoint(job, 2, artifacts={"../escaped": b"1"})
    with pytest.raises(ClientError, match="outside"):
        client.download(job, out)
