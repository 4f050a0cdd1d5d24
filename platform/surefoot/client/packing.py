"""A folder of code as a zip."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from surefoot.client.errors import ClientError
from surefoot.client.selection import Selection, select
from surefoot.jobs.entrypoint import Entrypoint
from surefoot.jobs.left_out import LeftOut

# For a job that stays on this machine.
LOCAL_LIMITS = {"max_files": 100_000, "max_unpacked_bytes": 4 << 30, "max_upload_bytes": 4 << 30}
_ADVICE = "List data and weights in .gitignore or .surefootignore."


def pack(
    folder: Path, entrypoint: Entrypoint | None, target: IO[bytes], limits: Mapping[str, int]
) -> Selection:
    """`limits` are the server's, so that a folder full of data is refused before it is read."""
    chosen = select(folder, limits["max_files"])
    if len(chosen.files) > limits["max_files"]:
        raise ClientError(
            f"{chosen.folder} has more than {limits['max_files']} files, "
            f"such as {next(reversed(chosen.files))}. {_ADVICE}"
        )
    if chosen.size > limits["max_unpacked_bytes"]:
        raise _too_large(f"{chosen.folder} holds", limits["max_unpacked_bytes"], chosen)
    if entrypoint is not None:
        check_entrypoint(chosen, entrypoint)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
        packed.comment = LeftOut(chosen.reasons()).as_comment()
        for name, (path, _) in chosen.files.items():
            try:
                packed.write(path, name)
            except UnicodeEncodeError:
                raise ClientError(f"The name {name!a} is not UTF-8; rename the file.") from None
            if target.tell() > limits["max_upload_bytes"]:
                raise _too_large("The upload is", limits["max_upload_bytes"], chosen)
    return chosen


def check_entrypoint(chosen: Selection, entrypoint: Entrypoint) -> None:
    """A module that is not here may be installed, so only one that is left out is refused."""
    if not any(path in chosen.files for path in entrypoint.files):
        for path in entrypoint.files:
            if (chosen.folder / path).is_file() and (why := LeftOut(chosen.reasons()).why(path)):
                raise ClientError(f"entrypoint: {why}")
        if not entrypoint.is_module:
            raise ClientError(f"entrypoint: {entrypoint.target} is not in {chosen.folder}")


def _too_large(what: str, limit: int, chosen: Selection) -> ClientError:
    sizes = chosen.sizes()
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
    listed = ", ".join(f"{name} ({sizes[name] / 2**20:.1f} MiB)" for name in largest)
    return ClientError(
        f"{what} more than the limit of {limit / 2**20:.4g} MiB. Largest: {listed}. {_ADVICE}"
    )
