"""The packages under `pip`, in an environment that sees this one's packages behind its own.

Ray's own `pip` option copies the whole virtual environment, torch and all, for each list of
requirements, and copies it thrice before it reports a bad one.
"""

import hashlib
import json
import os
import re
import site
import subprocess
import sys
import venv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions, version
from pathlib import Path

from filelock import FileLock

from surefoot.workers.code import Code
from surefoot.workers.requirements import NotInstalled, Requirements

# By package: a version, or for one from a repository its URL with the commit.
Versions = dict[str, str]

_LAST_LINES = 60
_SATISFIED = re.compile(r"^Requirement already satisfied: ([\w.-]+).* \(([^ ()]+)\)$", re.MULTILINE)
_LIST = ".surefoot-requirements.txt"  # beside the code, where pip looks for the files that it names


@dataclass(frozen=True)
class Installed:
    python: Path
    versions: Versions


def install(
    root: Path,
    lines: Sequence[str],
    env: Mapping[str, str],
    code: Code,
    versions: Versions | None = None,
) -> Installed:
    """With `versions`, just those. An environment made before, under `root`, is used again."""
    env = {**os.environ, **env}
    wanted = Requirements.read(lines, env, code)
    # Unless torch itself is asked for, no package may replace the build that fits this machine.
    if not any(re.match(r"\s*torch(?![\w.-])", line, re.IGNORECASE) for line in wanted.lines):
        lines = [*lines, f"torch=={_public(version('torch'))}"]
    present = sorted(str(path) for folder in _outer() for path in Path(folder).glob("*.dist-info"))
    sources = sorted(item for item in env.items() if item[0].startswith("PIP_"))
    key = [wanted.lines, code.digest() if wanted.use_code else None, sources, sys.version, present]

    def folder_for(*more: object) -> Path:
        return root / hashlib.sha256(json.dumps([*key, *more]).encode()).hexdigest()[:16]

    folder = folder_for()
    if versions is not None and _versions_in(folder) != versions:
        folder = folder_for(sorted(versions.items()))
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds copies of the code
    with FileLock(folder.with_suffix(".lock")):
        if (found := _versions_in(folder)) is None:
            try:
                found = _build(folder, lines, env, code, versions or {})
                # A constraint cannot hold a branch at its commit.
                if moved := _moved_branches(found, versions or {}):
                    urls = map(wanted.with_login, moved.values())
                    _pip(folder, env, "--no-deps", "--force-reinstall", *urls)
                    found |= moved
            except NotInstalled as error:
                cause = code.left_out.explain(error.cause, folder / "code")
                raise NotInstalled(cause, error.output) from None
            (folder / "draft").write_text(json.dumps(found))
            (folder / "draft").rename(folder / "versions.json")
    return Installed(folder / "bin" / "python", found)


def _outer() -> list[str]:
    return [*[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE), *site.getsitepackages()]


def _public(version: str) -> str:
    """Without the build's name, as in +cpu, which differs from one kind of node to another."""
    return version.partition("+")[0]


def _versions_in(folder: Path) -> Versions | None:
    complete = folder / "versions.json"
    return json.loads(complete.read_text()) if complete.exists() else None


def _build(
    folder: Path, lines: Sequence[str], env: Mapping[str, str], code: Code, versions: Versions
) -> Versions:
    venv.create(folder, clear=True, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    behind = "".join(f"import site; site.addsitedir({path!r})\n" for path in _outer())
    (packages / "outer.pth").write_text(behind)
    code.unpack(folder / "code")  # and it stays, for `-e .`
    (folder / "code" / _LIST).write_text("\n".join(lines), encoding="utf-8")
    pins = (f"{name}=={it}\n" for name, it in versions.items() if "://" not in it)
    (folder / "constraints.txt").write_text("".join(pins))
    said = _pip(folder, env, "--requirement", _LIST, "--constraint", "../constraints.txt")
    found = {_canonical(name): _public(it) for name, it in _SATISFIED.findall(said)}
    return dict(sorted((found | _own_versions(packages)).items()))


def _moved_branches(found: Versions, wanted: Versions) -> Versions:
    return {name: it for name, it in wanted.items() if "://" in it and found.get(name, it) != it}


def _own_versions(packages: Path) -> Versions:
    found = {}
    for package in distributions(path=[str(packages)]):
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        name = _canonical(package.name)
        if vcs := origin.get("vcs_info"):
            within = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
            found[name] = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{within}"
        elif "dir_info" not in origin:  # which is the job's own code, or a folder on the node
            found[name] = _public(package.version)
    return found


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _pip(folder: Path, env: Mapping[str, str], *arguments: str) -> str:
    options = ["--no-input", "--disable-pip-version-check", "--no-warn-conflicts"]
    result = subprocess.run(
        # With -P, since the code may have a module of the same name as one that pip imports.
        [folder / "bin" / "python", "-P", "-m", "pip", "install", *options, *arguments],
        cwd=folder / "code",
        env={name: value for name, value in env.items() if name != "PYTHONPATH"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode:
        lines = [line for line in _SATISFIED.sub("", result.stdout).splitlines() if line]
        raise NotInstalled(_cause(lines), "\n".join(lines[-_LAST_LINES:]))
    return result.stdout


def _cause(lines: list[str]) -> str:
    errors = [line.partition(":")[2].strip() for line in lines if line.lower().startswith("error:")]
    if errors[:1] == ["Exception:"]:  # pip's own traceback follows
        errors = [line.partition(": ")[2] for line in lines if re.match(r"[\w.]+: ", line)][::-1]
    return next(iter(errors or lines[-1:]), "")
