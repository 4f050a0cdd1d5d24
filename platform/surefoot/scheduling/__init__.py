"""Who gets which workers, and why."""
