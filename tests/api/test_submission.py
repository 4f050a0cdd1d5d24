import io
import json
import socket
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from surefoot.checkpoints import catalog
from surefoot.jobs.entrypoint import Entrypoint
from surefoot.jobs.parsing import SpecError
from surefoot_api.archives import repack
from tests.support.service import SCRIPT, Api, zip_of

pytest_plugins = ["tests.support.servers", "tests.support.service"]


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """With small limits. Its tests are all refusals, so it stays empty."""
    limits = {"max_upload_bytes": "2MiB", "max_unpacked_bytes": "3MiB", "max_files": 20}
    with Api(tmp_path_factory.mktemp("strict"), **limits) as api:
        yield api


def test_one_request_submits_a_script(api):
    files = {
        "spec": ("job.yaml", "entrypoint: train.py\n".encode("utf-16")),
        "code": ("train.py", SCRIPT),
    }
    response = api.http.post("/jobs", files=files)
    job = response.json()
    assert response.status_code == 201
    assert api.http.get(api.url + response.headers["location"]).json() == job
    assert (job["name"], job["state"], job["owner"], job["step"]) == ("train", "queued", "admin", 0)
    assert (job["total_steps"], job["digest"], job["workers"]) == (None, None, [])
    assert api.stored_code(job["id"]) == {"train.py": SCRIPT}


def test_default_resources_follow_the_cluster(api):
    def resources(**given):
        found = api.post_job(resources=given).json()["spec"]["resources"]
        return found["gpu"], found["cpu"]

    api.snapshot(gpus=0)
    assert resources() == (0, 1)
    api.snapshot(gpus=4)
    assert (resources(), resources(gpu=0, cpu=2)) == ((1, 1), (0, 2))


def test_zips_from_other_systems(api):
    expected = {"train.py": SCRIPT, "lib/été.py": b"1"}
    finder = {
        "p/": b"",
        "p/train.py": SCRIPT,
        "p/lib/été.py": b"1",
        "p/.DS_Store": b"",
        "__MACOSX/p/._x": b"",
    }
    powershell = {"train.py": SCRIPT, "lib\\": b"", "lib\\été.py": b"1"}
    for files in (expected, finder, powershell, {f"./{k}": v for k, v in expected.items()}):
        assert api.stored_code(api.submit(code=("c.zip", zip_of(files)))) == expected
    package = {"src/train.py": SCRIPT}
    job = api.submit(code=("c.zip", zip_of(package)), entrypoint="src/train.py")
    assert api.stored_code(job) == package


def _link():
    link = zipfile.ZipInfo("data")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    return link


def _with(files, **options):
    return zip_of({"train.py": SCRIPT, **files}, **options)


def _encrypted():
    data = bytearray(_with({}))
    data[data.index(b"PK\x01\x02") + 8] |= 1
    return bytes(data)


def _understated():
    data = bytearray(_with({"zeros": bytes(8 * 2**20)}))
    size = data.rindex(b"PK\x01\x02") + 24
    data[size : size + 4] = (10).to_bytes(4, "little")
    return bytes(data)


BAD_CODE = {
    "parent": (lambda: _with({"a/../../x": b""}), 422, "outside"),
    "absolute": (lambda: _with({"/x": b""}), 422, "outside"),
    "backslash": (lambda: _with({"..\\x": b""}), 422, "outside"),
    "drive": (lambda: _with({"C:\\x": b""}), 422, "outside"),
    "link": (lambda: _with({_link(): b"elsewhere"}), 422, "symbolic link"),
    "twice": (lambda: _with({"./train.py": b""}), 422, "twice"),
    "clash": (lambda: _with({"a": b"", "a/b": b""}), 422, "both a file and a folder"),
    "long": (lambda: _with({"x" * 300: b""}), 422, "too long"),
    "encrypted": (_encrypted, 422, "encrypted"),
    "bzip2": (lambda: _with({}, compression=zipfile.ZIP_BZIP2), 422, "deflate"),
    "cut": (lambda: _with({})[:-9], 422, "undamaged"),
    "empty": (lambda: b"", 422, "undamaged"),
    "understated": (_understated, 422, "undamaged"),
    "no script": (lambda: zip_of({"a/Train.py": b"", "b.py": b""}), 422, "has a/Train.py, b.py"),
    "bomb": (lambda: _with({"zeros": bytes(4 * 2**20)}), 413, "limit of 3.0MiB"),
    "files": (lambda: _with({str(n): b"" for n in range(20)}), 413, "more than 20 files"),
    "index": (lambda: _with({_commented(n): b"" for n in range(19)}), 413, "20 files"),
    "upload": (lambda: bytes(2 * 2**20 + 1), 413, "limit of 2.0MiB"),
}


def _commented(number):
    entry = zipfile.ZipInfo(str(number))
    entry.comment = b"x" * 65_000
    return entry


@pytest.mark.parametrize("case", BAD_CODE)
def test_bad_code_is_refused_before_a_job_exists(strict, case):
    make, status, message = BAD_CODE[case]
    response = strict.post_job(code=("code.zip", make()))
    assert (response.status_code, message in response.json()["detail"]) == (status, True)
    assert strict.is_empty()


def test_a_zip_damaged_at_any_byte_is_no_server_error(strict):
    whole, refused = _with({}), 0
    for index in range(len(whole)):
        for value in (0, 0x40, 0xFF):
            damaged = io.BytesIO(whole[:index] + bytes([value]) + whole[index + 1 :])
            try:
                target, command = io.BytesIO(), Entrypoint.parse("train.py")
                repack(damaged, "c.zip", command, target, strict.settings)
                assert zipfile.ZipFile(target).read("train.py") == SCRIPT
            except SpecError:
                refused += 1
            except Exception as error:
                assert getattr(error, "status_code", None) == 413, repr(error)
    assert refused > 100


@pytest.mark.parametrize(
    ("request_", "field"),
    [
        ({"workers": {"min": 0}}, "workers.min"),
        ({"entrypoint": "other.py"}, "entrypoint"),
        ({"params": {"x": "x" * 200_000}}, "spec"),
        ({"secrets": ["HF_TOKEN"]}, "secrets"),
        ({"form": {"secrets": '{"OTHER": "hunter2"}'}}, "secrets"),
        ({"form": {"secrets": "A=hunter2"}}, "secrets"),
        ({"form": {"extra": "1"}}, "extra"),
        ({"start_from": "nobody"}, "start_from.job"),
    ],
)
def test_a_bad_form_names_its_field(strict, request_, field):
    response = strict.post_job(**request_)
    assert response.status_code == 422
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["errors"][0]["field"] == field
    assert "hunter2" not in response.text and strict.is_empty()


@pytest.mark.parametrize(("signed", "length", "status"), [(False, 100, 401), (True, 10**10, 413)])
def test_refusals_do_not_wait_for_the_body(strict, signed, length, status):
    token = strict.settings.home_token() if signed else "wrong"
    with socket.create_connection(("127.0.0.1", strict.port), timeout=30) as connection:
        connection.sendall(
            f"POST /api/v1/jobs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n"
            f"Content-Type: multipart/form-data; boundary=b\r\n"
            f"Content-Length: {length}\r\n\r\n".encode()
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 %d" % status)


def test_a_chunked_body_is_limited_too(strict):
    head = b'--b\r\nContent-Disposition: form-data; name="code"; filename="c.zip"\r\n\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    response = strict.http.post("/jobs", content=iter([head, *[bytes(2**20)] * 3]), headers=headers)
    assert response.status_code == 413


def test_an_idempotency_key_makes_one_job(api_home, database_url):
    key = {"Idempotency-Key": "k1"}
    with Api(api_home, database=database_url) as api, ThreadPoolExecutor() as pool:
        ids = set(pool.map(lambda _: api.submit(headers=key), range(4)))
        assert api.service.storage.names("jobs") == list(ids) and len(ids) == 1
        assert api.post_job(headers=key, seed=1).status_code == 422
        assert api.submit(headers=key, http=api.client_for("other", "user")) not in ids


def test_secrets_are_kept_but_never_returned(api):
    job = api.submit(secrets=["HF_TOKEN"], form={"secrets": json.dumps({"HF_TOKEN": "hunter2"})})
    with api.service.database.read() as connection:
        assert api.service.vault.read(connection, job) == {"HF_TOKEN": "hunter2"}
    for path in ("/jobs", f"/jobs/{job}", f"/jobs/{job}/events"):
        assert "hunter2" not in api.http.get(path).text
    files = [path for path in api.settings.home.rglob("*") if path.is_file()]
    assert files and not any(b"hunter2" in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    "storage_url", ["folder", pytest.param("s3", marks=pytest.mark.slow)], indirect=True
)
def test_start_from(api_home, storage_url):
    with Api(api_home, storage=storage_url) as api:
        source = api.submit(name="first")
        assert "no checkpoint" in api.post_job(start_from="first").json()["detail"]
        api.checkpoint(source, 10, artifacts={"best.pt": b"best"})
        refused = api.post_job(start_from={"job": "first", "only": ["net"]}).json()["detail"]
        assert "did not track net" in refused and "model, opt" in refused

        whole = api.post_job(start_from="first").json()
        part = api.submit(start_from={"job": source[:6], "only": ["model"]})
        assert whole["spec"]["start_from"] == {
            "job": source,
            "only": None,
            "step": None,
            "settings": None,
        }
        api.move(source, "succeeded")
        assert api.http.delete(f"/jobs/{source}").status_code == 204
        assert not api.service.storage.job(source).exists(catalog.CODE)
        for job, artifacts in ((whole["id"], ["best.pt"]), (part, [])):
            folder = api.service.storage.job(job)
            assert list(catalog.read_manifest(folder, catalog.START).artifacts) == artifacts
            assert folder.read("start/state.safetensors") == b"weights"


def test_broken_storage_makes_no_job(api_home, tmp_path):
    (tmp_path / "file").touch()
    with Api(api_home, storage=str(tmp_path / "file")) as api:
        assert api.post_job().status_code == 503
        assert api.http.get("/jobs").json()["items"] == []


def test_a_name_in_a_windows_code_page_is_named(strict):
    archive = zip_of({"train.py": SCRIPT, "donnXes.csv": b""}).replace(b"donnXes", b"donn\x82es")
    assert "'données.csv' in the zip is not UTF-8" in strict.post_job(("a.zip", archive)).text


def test_accents_are_found_however_they_were_saved(api):
    composed, apart = "caf\xe9.py", "cafe\u0301.py"
    for saved, typed in [(composed, apart), (apart, composed)]:
        for code in [("a.zip", zip_of({saved: SCRIPT})), (saved, SCRIPT)]:
            assert list(api.stored_code(api.submit(code=code, entrypoint=typed))) == [composed]
