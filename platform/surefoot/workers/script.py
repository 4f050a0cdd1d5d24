"""Running a user's script as `python` would."""

import importlib.util
import os
import sys
import traceback
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path

from surefoot.jobs.arguments import CHECKPOINT_DIR, expand
from surefoot.jobs.spec import JobSpec
from surefoot.training.errors import TrainingError

_LIBRARY = str(Path(__file__).parents[1])


def run_script(spec: JobSpec, import_paths: Sequence[str], output: Path) -> None:
    """Runs it as `__main__`, and leaves it so: its objects are still in use when it has ended."""
    os.environ[CHECKPOINT_DIR] = str(output)
    if CHECKPOINT_DIR in spec.entrypoint:
        output.mkdir(parents=True, exist_ok=True)
    command = spec.command
    main, script = types.ModuleType("__main__"), Path(command.target)
    sys.modules["__main__"] = main
    sys.argv = [command.target, *(expand(it, spec.params, str(output)) for it in command.arguments)]
    sys.path[:0] = [
        str(Path.cwd() if command.is_module else script.resolve().parent),
        *import_paths,
    ]
    try:
        if command.is_module:
            main.__spec__ = found = _find(command.target)
            main.__package__, main.__loader__ = found.parent, found.loader
            sys.argv[0] = str(script := Path(found.origin or ""))
        main.__file__ = str(script.resolve())
        exec(compile(script.read_bytes(), str(script), "exec", dont_inherit=True), vars(main))
    except SystemExit as exit:
        if exit.code not in (None, 0):
            raise


def _find(name: str) -> ModuleSpec:
    """Imports the packages above it, as `python -m` does."""
    found = importlib.util.find_spec(name)
    if found is None:
        raise TrainingError(f"entrypoint: No module named {name!r}")
    return found if found.submodule_search_locations is None else _find(f"{name}.__main__")


def describe_failure(error: BaseException) -> tuple[str, str]:
    """One line, and the traceback. Surefoot's own frames are left out unless it is at fault."""
    report = traceback.TracebackException.from_exception(error)
    frames = list(report.stack)
    ours = bool(frames) and frames[-1].filename.startswith(_LIBRARY)
    if not ours or isinstance(error, ValueError | SyntaxError):
        report.stack[:] = [frame for frame in frames if not frame.filename.startswith(_LIBRARY)]
    if isinstance(error, SystemExit):
        summary = f"The script exited with {error.code!r}."
    elif isinstance(error, TrainingError):
        summary = str(error)
    else:
        summary = f"{type(error).__name__}: {error}"
    return " ".join(summary.split())[:1000], "".join(report.format())
