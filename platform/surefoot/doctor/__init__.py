"""`surefoot doctor`: jobs that show whether a cluster can train, and what their results mean."""
