"""Running a user's script as `python` would."""

import sys
import traceback
import types
from collections.abc import Sequence
from pathlib import Path

from surefoot.training.errors import TrainingError

_LIBRARY = str(Path(__file__).parents[1])


def run_script(script: Path, arguments: Sequence[str]) -> None:
    """Runs it as `__main__`, and leaves it so: its objects are still in use when it has ended."""
    main = types.ModuleType("__main__")
    main.__file__ = str(script.resolve())
    sys.modules["__main__"] = main
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        exec(compile(script.read_bytes(), str(script), "exec", dont_inherit=True), vars(main))
    except SystemExit as exit:
        if exit.code not in (None, 0):
            raise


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
