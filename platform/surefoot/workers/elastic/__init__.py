"""A worker for a script that uses the library: it replays, joins, trains, leads and leaves."""
