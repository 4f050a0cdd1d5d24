"""What a job is: its spec, its states, and what its supervisor reports."""
