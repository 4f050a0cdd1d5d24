"""Surefoot beside torchrun, Ray Train and torchft: `python -m benchmarks.peers --help`."""
