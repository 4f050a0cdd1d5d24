"""Users' projects, repositories and wheels."""

import os
import subprocess
import zipfile


def write(folder, files):
    """`files` maps names to texts, or lists the names of empty files."""
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def git(folder, *arguments):
    own = ["user.name=test", "user.email=test@example.com", "protocol.file.allow=always"]
    command = ["git", *(word for setting in own for word in ("-c", setting)), *map(str, arguments)]
    env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.run(
        command, cwd=folder, env=env, check=True, capture_output=True, text=True
    ).stdout


def commit(folder, files):
    """Makes it a repository if it is none. These files are tracked, whatever ignores them."""
    git(write(folder, files), "init", "--initial-branch=main")
    git(folder, "add", "--force", *files)
    git(folder, "commit", "--message", "Files")
    return folder


def make_wheel(folder, name, version, *requirements):
    metadata = [f"Name: {name}", f"Version: {version}"]
    metadata += (f"Requires-Dist: {requirement}" for requirement in requirements)
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        about = f"{name}-{version}.dist-info"
        wheel.writestr(f"{name}/__init__.py", f"__version__ = {version!r}\n")
        wheel.writestr(f"{about}/METADATA", "\n".join(["Metadata-Version: 2.1", *metadata, ""]))
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")
