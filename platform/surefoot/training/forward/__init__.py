"""State that the forward pass changes, kept independent of which worker ran which micro-batch."""
