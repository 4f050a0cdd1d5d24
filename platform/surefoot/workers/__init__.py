"""A worker process: it runs the script as one of a changing group. Free of Ray."""
