"""Sweeps: what to try next, which trial to stop, when it is over, and the loop that does it."""
