"""From micro-batches to the whole batch's gradient and buffers."""
