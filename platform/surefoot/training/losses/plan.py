"""What is known of one `step.backward` in the script, and when it is probed again."""

from dataclasses import dataclass

_FIRST_LOOPS, _CALLS_APART = 8, 100  # a loop's first call is probed if either is passed


@dataclass
class Plan:
    """The same on every worker. The fields' names are part of the checkpoint format."""

    probed: bool = False
    calls: int = 0  # with several micro-batches
    loops: int = 0
    loop: int = -1  # the position's `call` at the last one
    probed_at: int = 0  # a count of `calls`
    by_divisor: bool = True  # cross-entropy's terms are means over the whole batch
    unit: float | None = None  # of the divisor, for one sample
    two_passes: bool = False

    def count(self, loop: int, several: bool, workers: int) -> bool:
        """Whether this call is to be probed. A first batch may hide what a later one shows."""
        if not several:  # then all that matters is what the forward pass writes, for idle workers
            return workers > 1 and not self.probed
        new_loop, self.loop = loop != self.loop, loop
        self.loops += new_loop
        stale = self.loops <= _FIRST_LOOPS or self.calls - self.probed_at >= _CALLS_APART
        if due := (new_loop and stale) or _is_power_of_four(self.calls):
            self.probed_at = self.calls
        self.calls += 1
        return due


def _is_power_of_four(number: int) -> bool:
    """Or 0, but not 1."""
    return number == 0 or (number > 1 and number.bit_count() == 1 and number.bit_length() % 2 == 1)
