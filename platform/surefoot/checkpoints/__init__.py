"""The checkpoint format. Only `catalog` does without torch."""
