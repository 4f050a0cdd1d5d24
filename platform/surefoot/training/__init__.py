"""The training library: what a script imports and a worker runs."""
