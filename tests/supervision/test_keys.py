from surefoot.protocol import messages as m
from surefoot.supervision.keys import KeyRelay
from tests.support.transports import connected


def test_each_member_gets_one_message_with_the_keys_of_its_own_group():
    relay, members = KeyRelay(), ("a", "b", "c")
    for name in members:
        relay.add(name, m.Keys("all", tuple(set(members) - {name}), {name: name.encode()}))
    relay.add("a", m.Keys("pair", ("d",), {"a": b"other"}))
    sent = sorted((to, batch.topic, sorted(batch.items.values())) for to, batch in relay.take())
    everyone, pair = ("all", [b"a", b"b", b"c"]), ("pair", [b"other"])
    assert sent == [
        ("a", *everyone),
        ("a", *pair),
        ("b", *everyone),
        ("c", *everyone),
        ("d", *pair),
    ]
    assert not list(relay.take())


def test_a_members_key_does_not_grow_with_its_group():
    def key_sizes(size):
        with connected(size, keys := {}):
            return set(map(len, keys.values()))

    assert key_sizes(2) == key_sizes(6)
