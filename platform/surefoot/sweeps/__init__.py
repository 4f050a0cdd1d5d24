"""A sweep's decisions: what to try next, which trial to stop, and when it is over."""
