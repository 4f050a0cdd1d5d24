"""`run.evaluate` and `run.predict`: one pass over a dataset, shared among the workers."""
