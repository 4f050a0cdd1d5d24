"""Passes on the addresses by which the members of a group find each other."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from surefoot.protocol import messages as m


@dataclass
class _Batch:
    members: tuple[str, ...]
    items: dict[str, bytes] = field(default_factory=dict)


class KeyRelay:
    """A member gets one message with all that have come since the last, and not one from each."""

    def __init__(self) -> None:
        self._batches: dict[str, _Batch] = {}

    def add(self, sender: str, keys: m.Keys) -> None:
        if keys.topic not in self._batches:
            self._batches[keys.topic] = _Batch((sender, *keys.to))
        self._batches[keys.topic].items |= keys.items

    def take(self) -> Iterator[tuple[str, m.KeyBatch]]:
        batches, self._batches = self._batches, {}
        for topic, batch in batches.items():
            message = m.KeyBatch.of(topic, batch.items)
            yield from ((member, message) for member in batch.members)
