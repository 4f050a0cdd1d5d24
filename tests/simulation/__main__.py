"""`python -m tests.simulation 10000` runs that many seeds. A first seed and a mode may follow."""

import sys
from collections import Counter

from tests.simulation.world import World


def main(count, first=0, mode=None):
    count, first = int(count), int(first)
    seen, failed = Counter(), 0
    for seed in range(first, first + count):
        try:
            seen += World(seed, mode=mode).run().seen
        except AssertionError as error:
            failed += 1
            print(f"seed {seed}: {error}\n", flush=True)
    print(", ".join(f"{kind} {number}" for kind, number in sorted(seen.items())))
    print(f"{failed} of {count} seeds failed")
    return bool(failed)


sys.exit(main(*sys.argv[1:]))
