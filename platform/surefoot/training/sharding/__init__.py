"""A job's state split among its workers. A shard is one parameter's part of it."""
