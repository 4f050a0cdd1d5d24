import hashlib
import os

import pytest

from surefoot.checkpoints.catalog import Artifact
from surefoot.workers.synced_folder import SyncedFolder


def artifact(data):
    return Artifact(size=len(data), sha256=hashlib.sha256(data).hexdigest(), blob="blob")


def cut_short(_):
    yield b"wh"
    raise OSError("the storage is down")


@pytest.mark.parametrize("read", [cut_short, lambda _: iter([b"wrong"])])
def test_nothing_is_stored_from_a_folder_that_was_half_restored(tmp_path, read):
    folder, listing = SyncedFolder(tmp_path), {"best.pt": artifact(b"whole")}
    with pytest.raises(OSError):
        folder.restore(listing, read)
    with pytest.raises(OSError, match="not restored in full"):
        folder.store(folder.scan(), lambda name, _: artifact((tmp_path / name).read_bytes()))
    folder.restore(listing, lambda _: iter([b"whole"]))
    assert (
        folder.store(folder.scan(), lambda n, _: artifact((tmp_path / n).read_bytes())) == listing
    )


def test_a_rewrite_within_the_clocks_grain_is_seen(tmp_path):
    folder, path = SyncedFolder(tmp_path), tmp_path / "file"
    path.write_bytes(b"one")
    file = folder.scan()["file"]._replace(changed=2**62)  # as if it had been written just now
    assert folder.holds("file", file, artifact(b"one"))
    path.write_bytes(b"two")
    assert not folder.holds("file", file, artifact(b"one"))


def test_a_scan_takes_regular_files_of_any_name_and_restoring_follows_no_link(tmp_path):
    (root := tmp_path / "folder").mkdir()
    (outside := tmp_path / "outside").write_bytes(b"mine")
    (root / "link").symlink_to(outside)
    (root / "broken").symlink_to(tmp_path / "nowhere")
    (root / "circle").symlink_to(root / "circle")
    (root / os.fsdecode(b"caf\xe9")).touch()
    os.mkfifo(root / "pipe")
    folder = SyncedFolder(root)
    assert folder.scan().keys() == {"link", "caf?"}
    folder.restore({"link": artifact(b"new")}, lambda _: iter([b"new"]))
    assert (outside.read_bytes(), (root / "link").read_bytes()) == (b"mine", b"new")
