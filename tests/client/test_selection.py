"""Which files of a folder go up."""

import random
import shutil
import unicodedata

import pytest

from surefoot.client import ClientError
from surefoot.client.selection import select
from surefoot.jobs.left_out import LeftOut
from tests.support.folders import commit, git, write

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nabc\n"


@pytest.fixture(params=["plain", "git"])
def project(request, tmp_path):
    (folder := tmp_path / "project").mkdir()
    if request.param == "git":
        git(folder, "init")
    return folder


def sent(folder):
    return {name for name in select(folder).files if not name.endswith("ignore")}


def test_credentials_stay_behind_and_are_named(project):
    private = [".env", "conf/.env.production", "id_rsa", "tls/server.pem", ".aws/config", ".netrc"]
    ordinary = ["train.py", "env.py", "secrets.py", ".env.example", "tokenizer.json", "keys.txt"]
    write(write(project, private + ordinary), {"deploy": KEY})
    (project / "settings").symlink_to(".env")
    assert sent(project) == set(ordinary)
    (said,) = select(project).surprises()
    assert "credentials" in said and all(name in said for name in [*private, "deploy", "settings"])


def test_a_credential_goes_up_only_when_it_is_asked_for_by_name(project):
    write(project, [".env", "conf/a.pem", "conf/b.pem", "conf/c.yaml"])
    write(project, {".gitignore": "!.env\n", ".surefootignore": "!*\n!conf/\n!*.pem\n"})
    assert sent(project) == {"conf/c.yaml"}
    write(project, {".surefootignore": "!.env\n!conf/a.pem\n"})
    assert sent(project) == {".env", "conf/a.pem", "conf/c.yaml"}


def test_a_tracked_credential_stays_behind_too(tmp_path):
    assert sent(commit(tmp_path, [".env", "train.py"])) == {"train.py"}


@pytest.mark.parametrize("file", [".gitignore", ".surefootignore"])
def test_a_list_of_what_to_keep(project, file):
    write(project, ["train.py", "a/b/net.py", "a/b/net.pt", "notes.md"])
    write(project, {file: "*\n!*/\n!*.py\n"})
    assert sent(project) == {"train.py", "a/b/net.py"}


def test_its_own_file_has_the_last_word(project):
    write(project, ["train.py", "data/vocab.json", "data/train.bin", "docs/a.md", "outputs/a"])
    write(project, {".gitignore": "data/\n", ".surefootignore": "!data/vocab.json\ndocs\n!outputs"})
    assert sent(project) == {"train.py", "data/vocab.json", "outputs/a"}
    assert select(project).left_out["data/train.bin"].text == "it matches `data/` in .gitignore:1"


def test_in_a_work_tree_the_list_is_gits(tmp_path):
    library = commit(tmp_path / "library", {"net.py": "", ".gitignore": "*.tmp"})
    project = commit(tmp_path / "p", {".gitignore": "data/\n", "data/vocab.json": "", "gone": ""})
    git(project, "submodule", "add", library, "vendor")
    (project / "gone").unlink()
    write(project, ["data/train.bin", "new.py", "mine.txt", "vendor/new.py", "vendor/a.tmp"])
    write(project, {".git/info/exclude": "mine.txt"})
    expected = {".gitmodules", "data/vocab.json", "new.py", "vendor/net.py", "vendor/new.py"}
    assert sent(project) == expected
    assert sent(project / "data") == {"vocab.json"}

    git(project, "commit", "--message", "Add a library")
    git(tmp_path, "clone", project, "clone")
    assert list(select(tmp_path / "clone").surprises()) == [
        "Left out, as it is a submodule that is not checked out: vendor/"
    ]


@pytest.mark.parametrize("seed", range(40))
def test_without_git_the_same_files_are_chosen_as_git_would(tmp_path, seed):
    draw = random.Random(seed)

    def path(words, most):
        return "/".join(draw.choices(words, k=draw.randint(1, most)))

    def rule():
        body = path(["a", "b", "*", "**", "*.py", "x.py", "y.txt", "[ab]", "?"], 3)
        return draw.choice(["", "", "!"]) + draw.choice(["", "", "/"]) + body + draw.choice("  /")

    folders = ["", *(f"{path('ab', 3)}/" for _ in range(6))]
    write(tmp_path, [folder + name for folder in folders for name in ("x.py", "y.txt")])
    for folder in ("", draw.choice(folders)):
        write(tmp_path, {f"{folder}.gitignore": "\n".join(rule() for _ in range(4))})
    git(tmp_path, "init")
    listed = git(tmp_path, "ls-files", "-co", "--exclude-standard").split()
    shutil.rmtree(tmp_path / ".git")
    assert set(select(tmp_path).files) == set(listed)


def test_a_pattern_that_means_nothing(project):
    write(project, {"train.py": "", ".gitignore": "[z-a]\n"})
    assert sent(project) == {"train.py"}
    write(project, {".surefootignore": "# mine\n[z-a]\n"})
    with pytest.raises(ClientError, match=r"\.surefootignore:2: `\[z-a\]` is no pattern"):
        select(project)


def test_what_tools_wrote_and_dangling_links_are_named(project):
    write(project, ["train.py", "web/node_modules/a.js", "wandb/run/log", "outputs/1/model.pt"])
    write(project, ["pkg/wandb/__init__.py", "pkg/outputs/head.py"])
    (project / "data").symlink_to("/nowhere")
    assert sent(project) == {"train.py", "pkg/wandb/__init__.py", "pkg/outputs/head.py"}
    link, written = select(project).surprises()
    assert link == "Left out, as it is a link to nothing: data"
    assert written.endswith("earlier runs wrote: outputs/, wandb/, web/node_modules/")


def test_accents_are_composed(project):
    assert sent(write(project, [unicodedata.normalize("NFD", "données.csv")])) == {"données.csv"}


def test_the_reasons_fit_a_zips_comment_and_no_folder_crowds_out_another():
    reasons = {f"images/{number}.png": "it matches `*.png`" for number in range(20_000)}
    comment = LeftOut(reasons | {"z/train.bin": "it matches `*.bin`"}).as_comment()
    assert len(comment) < 2**16
    assert "`*.bin`" in LeftOut.from_comment(comment).why("z/train.bin")
