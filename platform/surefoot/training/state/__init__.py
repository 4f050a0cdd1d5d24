"""What a checkpoint saves and a joining worker receives, and the checks on it."""
