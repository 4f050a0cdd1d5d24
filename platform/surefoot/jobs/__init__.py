"""What a job is: its spec and its states."""
