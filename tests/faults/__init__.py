"""A package, so that its tests share one cluster, which then ends."""
