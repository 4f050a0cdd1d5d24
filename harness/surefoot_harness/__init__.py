"""Real clusters, servers and faults on one machine, for the soak, tests and benchmarks."""
