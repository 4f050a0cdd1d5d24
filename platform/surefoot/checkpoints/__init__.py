"""The checkpoint format. Only `codec` and `shards` need torch."""
