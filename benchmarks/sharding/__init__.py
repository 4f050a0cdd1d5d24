"""`shard` beside torch's FSDP2 and ZeroRedundancyOptimizer, on the same work, on the CPU."""
