"""The centre of an asynchronous job: a server that holds a part of it, and a worker's client."""
