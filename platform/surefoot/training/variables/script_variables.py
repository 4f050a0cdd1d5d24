"""The script's variables, as a part of the job's state."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from surefoot.training.data.stream_state import HUGGING_FACE_STREAMS
from surefoot.training.errors import TrainingError
from surefoot.training.variables import files
from surefoot.training.variables.kinds import Kind, named_items
from surefoot.training.variables.namespaces import Globals, Namespace, script_namespaces
from surefoot.training.variables.restoring import Restorer, Wanted
from surefoot.training.variables.saving import Entry, Saver
from surefoot.training.variables.scanner import WHOLE, Node, Scan, Scanner, describe, identity

REPLAYED_BYTES = 256 << 20  # of what was made between loops, and so is needed only after a gap


@dataclass(frozen=True)
class Elsewhere:
    """The state that is saved by other means. Variables may refer to it."""

    objects: Mapping[str, Any]
    weights: Mapping[str, Tensor]
    ids: set[int]  # of those, and of the tracked modules' submodules
    values: dict[Any, Any]  # `run.state`


@dataclass
class ScriptVariables:
    elsewhere: Callable[[], Elsewhere]
    folder: str = "\0"  # this worker's own, if it has one
    data: Mapping[str, Any] = field(default_factory=dict)  # what the open loop reads
    of_framework: Mapping[str, Any] = field(default_factory=dict)  # the trainer that runs that loop
    counters: Callable[[], list[Any]] = list  # of each `enumerate` around it
    generators: list[Any] = field(default_factory=list)  # the script's own, as the call began
    _scanner: Scanner = field(default_factory=lambda: Scanner(quick=False))

    def roots(self, held: Elsewhere) -> list[Namespace]:
        return [
            Namespace("<tracked>", held.objects),
            Namespace("<weights>", held.weights),
            Namespace("<run>", {"state": held.values}),
            *script_namespaces(),
            Namespace("<data>", self.data),
            Namespace("<framework>", self.of_framework),
        ]

    @contextmanager
    def reading(self, data: Mapping[str, Any], counters: Callable[[], list[Any]]) -> Iterator[None]:
        """Around a loop, replayed or not."""
        self.data, self.counters = data, counters
        try:
            yield
        finally:
            self.data, self.counters = {}, list

    def begin_loop(self) -> None:
        held, scanner = self.elsewhere(), self._scanner
        scan = scanner.begin(self.roots(held), held.ids | {id(held.values)})
        self.generators = _drawn_from(scan)
        for generator in _generators(scan):  # one without a seed differs from the start
            scan.nodes[id(generator)].changed[WHOLE] = scanner.period
        if scanner.period == 1:
            self._note_open_files(scan)

    def _note_open_files(self, scan: Scan) -> None:
        """As changes, since a replay skips what the set-up does under `if run.is_leader:`."""
        opened = {scan.nodes[n] for n, it in scan.values.items() if files.describe(it, self.folder)}
        for node in scan.nodes.values() if opened else ():
            if node.kind is Kind.NAMED and not node.foreign:
                held = (node.summary or {}).items()
                node.changed |= {key: 1 for key, it in held if type(it) is Node and it in opened}

    def find_generators(self) -> None:
        """For an evaluation between loops."""
        self.generators = _drawn_from(self.quick_scan())

    def quick_scan(self) -> Scan:
        held = self.elsewhere()
        return Scanner(quick=True).begin(self.roots(held), held.ids)

    def instances(self, cls: type) -> dict[str, Any]:
        return {describe(path): it for path, it in self.quick_scan().instances(cls)}

    @property
    def begun(self) -> bool:
        return self._scanner.period > 0

    def save(self, *, only_this_loop: bool, records_dropped: bool = False) -> list[Entry]:
        """What has changed since the first loop began. It holds the live tensors."""
        if not self.begun:
            return []
        held, period = self.elsewhere(), self._scanner.period
        scan = self._scanner.scan(self.roots(held), held.ids | {id(held.values)})
        refuse_moved_iterators(scan, period)
        saver = Saver(
            scan=scan,
            recent=period,
            weights=held.weights,
            folder=self.folder,
            replayed_from=period - 1 if records_dropped else 0,
            replayed_bytes=REPLAYED_BYTES,
        )
        return saver.save(scan.changes(period if only_this_loop else 1))

    def ignores(self, value: Any) -> bool:
        node = self._scanner.nodes.get(identity(value))
        return node is not None and WHOLE in node.ignored

    def restorer(self, entries: list[Entry]) -> Restorer:
        roots = self.roots(self.elsewhere()) if any("at" in it for it in entries) else []
        return Restorer(entries, roots, lambda: self.elsewhere().weights, self.folder)

    def load(self, restorer: Restorer, *, gap: bool, new_code: bool) -> None:
        """Changes of the open loop are all put back, and earlier ones where the replay lacks them.

        After a `gap` in what it was given, the replay cannot be trusted with any.
        """
        scanner = self._scanner
        if gap:
            self._compare_unsaved(restorer)
        lacking = unless_changed(scanner, but_numbers=not new_code)
        restorer.apply(lambda *it: not it[2] and (gap or lacking(*it)))
        self.begin_loop()
        for node in scanner.nodes.values() if gap else ():
            node.changed = {k: at if at == scanner.period else 1 for k, at in node.changed.items()}
        restorer.apply(lambda _value, _key, recent, _numbers: recent)

    def _compare_unsaved(self, restorer: Restorer) -> None:
        for entry, value in restorer.found():
            node = self._scanner.nodes.get(identity(value))
            if entry.get("checksum") is None or node is None or node.summary is None:
                continue
            if node.summary[-1 if node.kind is Kind.ARRAY else 0] not in (None, entry["checksum"]):
                raise TrainingError(
                    f"{describe(entry['at'])} came out differently in a replay, which lacks the "
                    "weights of an earlier loop's end, and it is too large to be saved as a "
                    "variable. Compute it with run.once, or keep it in a tracked object."
                )

    @contextmanager
    def ignoring_changes(self, data: Mapping[str, Any]) -> Iterator[list[tuple[Any, Any]]]:
        """What a dataset changes in itself as it loads, such as a cache, is each worker's own.

        The list is filled with those values and keys.
        """
        watch, found = Watch(data), list[tuple[Any, Any]]()
        yield found
        found += watch.changes(data)
        for value, key in found:
            self._scanner.ignore(value, key)


class Watch:
    """Notices changes to all that some objects and their code can reach. It holds none of them."""

    def __init__(self, objects: Mapping[str, Any], apart_from: Iterable[Any] = ()) -> None:
        self._apart_from = set(map(id, apart_from))
        self.names: list[str] = []  # of the last changes
        self._scanner = Scanner(quick=True, follow_code=True)
        self.changes(objects)

    def changes(self, objects: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """Since it was last asked, as values and their keys."""
        scan = self._scanner.begin([Globals("<data>", dict(objects))], self._apart_from)
        if found := list(scan.changes(self._scanner.period - 1)):
            reseeded = set(map(id, _drawn_from(scan)))
            found = [it for it in found if id(it[0]) not in reseeded]
        self.names = [describe(node.path or ("",), key) for _, node, key in found]
        return [(value, key) for value, _, key in found]

    def ignore(self, changes: list[tuple[Any, Any]]) -> None:
        for value, key in changes:
            self._scanner.ignore(value, key)


class IteratorWatch:
    """Looks after a loop's first steps, and not hours later at its first checkpoint."""

    def __init__(self, variables: ScriptVariables) -> None:
        self._variables = variables
        self._scanner = Scanner(quick=True)
        self._steps = 0

    def after_step(self) -> None:
        self._steps += 1
        if self._steps <= 2:
            held = self._variables.elsewhere()
            scan = self._scanner.begin(self._variables.roots(held), held.ids)
            refuse_moved_iterators(scan, 1)


def unless_changed(scanner: Scanner, *, but_numbers: bool) -> Wanted:
    """Keeps what this worker's own run of the code has set."""
    return lambda value, key, _recent, numbers: (
        (numbers and but_numbers) or not scanner.has_changed(value, key)
    )


def refuse_moved_iterators(scan: Scan, since: int) -> None:
    for _, node, _ in scan.changes(since):
        if node.kind is Kind.ITERATOR and node.summary and not node.summary.restorable:
            raise TrainingError(
                f"The iterator {describe(node.path or ('',))} is drawn from step after step, but "
                "a worker that joins or resumes would start it again. For a second dataset, write "
                'run.steps({"labelled": a, "unlabelled": b}, batch_size={...}), and '
                'step.backward(loss_fn, on="unlabelled"). Or index its items by step.index.'
            )


def _generators(scan: Scan) -> list[Any]:
    return [scan.values[name] for name, it in scan.nodes.items() if it.kind is Kind.GENERATOR]


def _drawn_from(scan: Scan) -> list[Any]:
    """Hugging Face's streams keep a generator as their seed, and draw from a copy of it.

    With another seed, `take` and `skip` of one shuffled stream would overlap.
    """
    streams = (it for it in scan.values.values() if type(it).__module__ == HUGGING_FACE_STREAMS)
    seeds = {id(it) for stream in streams for it in named_items(stream).values()}
    return [it for it in _generators(scan) if id(it) not in seeds]
