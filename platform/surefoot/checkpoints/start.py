"""Copies one job's checkpoint in as the start of another, for `start_from`."""

from surefoot.checkpoints import catalog
from surefoot.checkpoints.catalog import FINAL, START, CheckpointFile, InvalidCheckpoint, Manifest
from surefoot.storage import Storage

_TRIES = 5  # a running job may prune the checkpoint while it is being copied
_LISTED = 10


def copy_start(
    source: Storage, target: Storage, *, with_artifacts: bool, step: int | str | None = None
) -> Manifest:
    """The newest, with the final weights; or just the one at that step, or the "best" one.

    It never takes another in place of one that is damaged.
    """
    for tries_left in reversed(range(_TRIES)):
        found = list(catalog.committed(source))
        manifests = [it for it in found if isinstance(it, Manifest)]
        try:
            if step is None:
                manifest, final = _newest(found, with_artifacts)
            else:
                manifest, final = _at(step, source, found), None
            return _copy(source, target, manifest, final, with_artifacts)
        except (_Damaged, FileNotFoundError) as problem:
            if tries_left and catalog.list_checkpoints(source) != manifests:
                target.remove(START)
                continue
            whole = next((it for it in manifests if not it.final and _is_whole(source, it)), None)
            remedy = "None of its checkpoints is whole"
            if whole is not None:
                remedy = (
                    f"The newest that is whole is at step {whole.step}; to take it, set "
                    f"start_from.step to {whole.step}"
                )
            which = "its newest checkpoint" if step is None else "that checkpoint"
            raise InvalidCheckpoint(f"{which} is damaged: {problem}. {remedy}") from None
    raise AssertionError("the last try returns or raises")


class _Damaged(Exception):
    pass


def _newest(
    found: list[Manifest | InvalidCheckpoint], with_artifacts: bool
) -> tuple[Manifest, Manifest | None]:
    final = None
    for manifest in found:
        if isinstance(manifest, InvalidCheckpoint):
            raise _Damaged(manifest)
        if not manifest.final:
            fits = final is not None and (final.step == manifest.step or not with_artifacts)
            return manifest, final if fits else None
        final = final or manifest
    raise InvalidCheckpoint("it has no checkpoint")


def _at(step: int | str, source: Storage, found: list[Manifest | InvalidCheckpoint]) -> Manifest:
    manifests = [it for it in found if isinstance(it, Manifest) and not it.final]
    if step == "best":
        if (best := catalog.read_best(source)) is None:
            raise InvalidCheckpoint("it has no best checkpoint, which needs checkpoint.keep_best")
        if manifest := next((it for it in manifests if it.name == best.name), None):
            return manifest
        raise _Damaged(f"checkpoints/{best.name} has no whole manifest")
    if there := [it for it in manifests if it.step == step]:
        return next((it for it in there if there[1:] and _is_whole(source, it)), there[0])
    steps = ", ".join(map(str, list(dict.fromkeys(it.step for it in manifests))[:_LISTED]))
    has = f"its newest are at steps {steps}" if steps else "it has none at all"
    raise InvalidCheckpoint(f"it has no checkpoint at step {step}; {has}")


def _is_whole(source: Storage, manifest: Manifest) -> bool:
    try:
        for name, file in manifest.files.items():
            catalog.read_file(source, file.location(manifest.folder, name), file)
    except InvalidCheckpoint:
        return False
    return all(source.exists(it.location) for it in manifest.artifacts.values())


def _copy(
    source: Storage,
    target: Storage,
    manifest: Manifest,
    final: Manifest | None,
    with_artifacts: bool,
) -> Manifest:
    # Under their old names, the new job's workers would write over them. No attempt is 0.
    theirs = (final or manifest).artifacts if with_artifacts else {}
    artifacts = {
        path: artifact.model_copy(update={"blob": f"00000-0000000-{number:09}"})
        for number, (path, artifact) in enumerate(theirs.items())
    }
    files = _copy_files(source, manifest, target, "")
    files |= _copy_files(source, final, target, f"{FINAL}/") if final else {}
    for path, artifact in artifacts.items():
        source.copy_to(theirs[path].location, target, artifact.location)
    objects = list(dict.fromkeys([*manifest.objects, *(final.objects if final else ())]))
    copied = manifest.model_copy(
        update={"files": files, "artifacts": artifacts, "objects": objects}
    )
    catalog.write_manifest(target, START, copied)
    return copied


def _copy_files(
    source: Storage, manifest: Manifest, target: Storage, prefix: str
) -> dict[str, CheckpointFile]:
    copies = {}
    for name, file in manifest.files.items():
        try:
            data = catalog.read_file(source, file.location(manifest.folder, name), file)
        except InvalidCheckpoint as problem:
            raise _Damaged(problem) from None
        target.write(f"{START}/{prefix}{name}", data)
        copies[prefix + name] = file.model_copy(update={"shared": None})
    return copies
