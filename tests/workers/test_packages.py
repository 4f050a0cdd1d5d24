"""Real pip, on wheels and repositories made here."""

import subprocess
import threading
from base64 import b64encode
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from surefoot.workers import packages
from surefoot.workers.code import Code
from surefoot.workers.requirements import NotInstalled
from tests.support.folders import commit, git, make_wheel
from tests.support.layouts import OFFLINE, PYPROJECT
from tests.support.service import zip_of

pytestmark = pytest.mark.slow


@pytest.fixture
def install(tmp_path):
    def install(*lines, node="a", files=None, versions=None, **env):
        env = OFFLINE | {"PIP_FIND_LINKS": str(tmp_path), "no_proxy": "127.0.0.1"} | env
        return packages.install(tmp_path / node, lines, env, Code(zip_of(files or {})), versions)

    return install


@pytest.fixture
def private_repository(tmp_path):
    """The URL of the folder `repository`, with the password that its server asks for."""

    class Guarded(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == f"Basic {b64encode(b'me:hunter2').decode()}":
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Basic")
            return self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://me:hunter2@127.0.0.1:{server.server_port}/repository/.git"
        server.shutdown()


def version_of(name, installed):
    program = f"import {name}; print({name}.__version__)"
    return subprocess.check_output([installed.python, "-c", program], text=True).strip()


def test_an_environment_is_used_again_only_for_the_same_requirements(install, tmp_path):
    make_wheel(tmp_path, "vision", "1.0")
    make_wheel(tmp_path, "vision", "2.0")
    first = install("vision==${VER}", VER="1.0")
    assert version_of("vision", first) == "1.0"
    assert version_of("vision", install("vision==${VER}", VER="2.0")) == "2.0"
    (mark := first.python.with_name("mark")).touch()
    assert install("vision==${VER}", VER="1.0", OTHER="x") == first and mark.exists()
    for wanted in ("1.0", "2.0"):
        files = {"a.txt": "-r b.txt", "b.txt": f"vision=={wanted}".encode("utf-16")}
        assert version_of("vision", install("-r a.txt", files=files)) == wanted


def test_a_project_is_installed_anew_when_its_code_changes(install):
    for version in "12":
        files = {"pyproject.toml": PYPROJECT, "mynet.py": f"__version__ = {version}"}
        assert version_of("mynet", install(".", files=files)) == version


def test_a_later_node_gets_the_first_ones_versions(install, tmp_path, private_repository):
    def release(version):
        make_wheel(tmp_path, "codec", version)
        make_wheel(tmp_path, "vision", version, "codec")
        files = {"pyproject.toml": PYPROJECT, "mynet.py": f"__version__ = {version!r}"}
        git(commit(tmp_path / "repository", files), "update-server-info")

    lines = "vision", f"git+{private_repository}@main"
    release("1.0")
    first = install(*lines)
    release("2.0")
    names = ("vision", "codec", "mynet")
    newest = install(*lines, node="b")  # for another job
    assert [version_of(name, newest) for name in names] == ["2.0"] * 3
    later = install(*lines, node="b", versions=first.versions)
    assert [version_of(name, later) for name in names] == ["1.0"] * 3
    assert later.versions == first.versions and "hunter2" not in str(later.versions)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-r again.txt", "again.txt includes itself"),
        ("-r absent.txt", "absent.txt"),
        ("vision; python_version >= 3.9", "python_version >= 3.9"),
        ("vision; pyton_version >= '3.9'", "pyton_version"),
        (".", "pyproject.toml"),
    ],
)
def test_a_mistake_is_named(install, line, cause):
    with pytest.raises(NotInstalled) as error:
        install(line, files={"again.txt": "-r ./again.txt"})
    assert cause in error.value.summary
