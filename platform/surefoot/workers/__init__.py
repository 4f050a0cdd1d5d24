"""A worker process: it runs the script as one of a changing team. Free of Ray."""
