"""`surefoot demo`. The folder `job` is the example that it submits."""
