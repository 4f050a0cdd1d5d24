"""The worker group, and how its members exchange tensors."""
