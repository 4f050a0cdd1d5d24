"""The parts of asynchronous training: a centre that takes pushes, and a worker's replica."""
