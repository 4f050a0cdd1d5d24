"""Which samples and random numbers each micro-batch gets, whoever computes it."""
