"""An upload, checked and written again as a plain zip that any worker can safely unpack."""

import posixpath
import re
import shutil
import stat
import unicodedata
import zipfile
import zlib
from typing import IO, Any, NoReturn

from fastapi import HTTPException

from surefoot.jobs.entrypoint import Entrypoint
from surefoot.settings import ServerSettings
from surefoot_api.problems import invalid

_DAMAGED = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OverflowError)
_INDEX_BYTES_PER_FILE = 512
_ADVICE = "Leave data and weights out, and have the script read them from where they are kept."


def upload_too_large(settings: ServerSettings) -> HTTPException:
    limit = settings.max_upload_bytes.human_readable()
    return HTTPException(413, f"The upload is larger than the limit of {limit}. {_ADVICE}")


def repack(
    upload: IO[bytes],
    filename: str,
    command: Entrypoint,
    target: IO[bytes],
    settings: ServerSettings,
) -> bytes:
    """Write a .py file or a zip to `target`, so that the entrypoint is found from its root.

    Returns the zip's comment, which says what was left out of it.
    """
    if upload.seek(0, 2) > settings.max_upload_bytes:
        raise upload_too_large(settings)
    upload.seek(0)
    with zipfile.ZipFile(target, "w") as packed:
        if filename.endswith(".py"):
            name, script = posixpath.basename(_normalized(filename)), command.files[0]
            if name != posixpath.basename(script):
                _refuse_missing(script, [name])
            _check_length(script)
            _copy(upload, packed, script, executable=False)
            return b""
        try:
            with zipfile.ZipFile(
                _ReadLimitedFile(upload, settings), metadata_encoding="utf-8"
            ) as source:
                for name, member in _strip_top_folder(_members(source, settings), command).items():
                    with source.open(member) as file:
                        _copy(file, packed, name, bool(member.external_attr >> 16 & stat.S_IXUSR))
                return source.comment
        except UnicodeDecodeError as error:
            # The zip does not say which of Windows' code pages it is in. This is the commonest.
            raise invalid(
                "code",
                f"the name {error.object[:200].decode('cp437')!r} in the zip is not UTF-8; rename "
                "that file, or have `surefoot submit` zip the folder",
            ) from None
        except _DAMAGED as error:
            raise invalid("code", f"must be a .py file or an undamaged .zip ({error})") from None


def _normalized(name: str) -> str:
    """Windows PowerShell writes backslashes, and macOS decomposed accents (NFD)."""
    return unicodedata.normalize("NFC", name.replace("\\", "/"))


class _ReadLimitedFile:
    """ZipFile reads its whole index in one call, and would spend minutes on millions of entries."""

    def __init__(self, file: IO[bytes], settings: ServerSettings) -> None:
        self._file = file
        self._settings = settings
        self.tell, self.seekable = file.tell, file.seekable

    def read(self, size: int = -1) -> bytes:
        if size > 1024 * 1024 + _INDEX_BYTES_PER_FILE * self._settings.max_files:
            raise _too_many_files(self._settings)
        return self._file.read(size)

    def seek(self, offset: int, whence: int = 0) -> Any:
        if whence == 0 and not 0 <= offset <= self._settings.max_upload_bytes:
            raise zipfile.BadZipFile("an offset lies outside the file")
        return self._file.seek(offset, whence)


def _too_many_files(settings: ServerSettings) -> HTTPException:
    return HTTPException(413, f"The code has more than {settings.max_files} files. {_ADVICE}")


def _members(source: zipfile.ZipFile, settings: ServerSettings) -> dict[str, zipfile.ZipInfo]:
    members: dict[str, zipfile.ZipInfo] = {}
    for member in source.infolist():
        given = _normalized(member.filename)
        shown = repr(member.filename[:200])
        if re.match(r"/|[A-Za-z]:", given) or ".." in given.split("/"):
            raise invalid("code", f"{shown} would be unpacked outside the code's folder")
        name = posixpath.normpath(given)
        finders_own = name.startswith("__MACOSX/") or posixpath.basename(name) == ".DS_Store"
        if given.endswith("/") or name == "." or finders_own:
            continue
        if stat.S_ISLNK(member.external_attr >> 16):
            raise invalid("code", f"{shown} is a symbolic link; zip the file it points to")
        if member.flag_bits & 1:
            raise invalid("code", "the zip is encrypted; make it without a password")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # Python cannot limit the decompressed size of a bzip2 or LZMA block.
            raise invalid("code", f"{shown} is not compressed with the usual method, deflate")
        if name in members:
            raise invalid("code", f"{shown} is in the zip twice")
        _check_length(name)
        members[name] = member
    if len(members) > settings.max_files:
        raise _too_many_files(settings)
    # zipfile never returns more of a member than its stated size.
    if sum(member.file_size for member in members.values()) > settings.max_unpacked_bytes:
        limit = settings.max_unpacked_bytes.human_readable()
        raise HTTPException(413, f"The code unpacks to more than the limit of {limit}. {_ADVICE}")
    for name in members:
        while name := name.rpartition("/")[0]:
            if name in members:
                raise invalid("code", f"{name!r} is both a file and a folder in the zip")
    return members


def _check_length(name: str) -> None:
    encoded = name.encode()
    if len(encoded) > 1024 or any(len(part) > 255 for part in encoded.split(b"/")):
        raise invalid("code", f"the path {name[:80]!r}... is too long to unpack")


def _strip_top_folder(
    members: dict[str, zipfile.ZipInfo], command: Entrypoint
) -> dict[str, zipfile.ZipInfo]:
    """Finder and Explorer put everything inside one folder."""
    if not members.keys().isdisjoint(command.files):
        return members
    if len({name.partition("/")[0] for name in members}) == 1:
        within = {name.partition("/")[2]: member for name, member in members.items()}
        if not within.keys().isdisjoint(command.files):
            return within
    if not command.is_module:  # which may be installed, or on the spec's PYTHONPATH
        _refuse_missing(command.target, list(members))
    return members


def _refuse_missing(script: str, names: list[str]) -> NoReturn:
    wanted = posixpath.basename(script).lower()
    scripts = [name for name in names if name.endswith(".py")]
    scripts.sort(key=lambda name: (posixpath.basename(name).lower() != wanted, name.count("/")))
    found = ", ".join(scripts[:5]) + (", ..." if scripts[5:] else "") or "no .py file"
    raise invalid("entrypoint", f"{script} is not in the uploaded code, which has {found}")


def _copy(file: IO[bytes], packed: zipfile.ZipFile, name: str, executable: bool) -> None:
    entry = zipfile.ZipInfo(name)
    entry.compress_type = zipfile.ZIP_DEFLATED
    entry.external_attr = (stat.S_IFREG | (0o755 if executable else 0o644)) << 16
    with packed.open(entry, "w", force_zip64=True) as copy:
        shutil.copyfileobj(file, copy)
