"""The one loop that makes the cluster match what the store says is wanted."""
