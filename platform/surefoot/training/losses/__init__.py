"""Makes a step's gradient that of the whole batch, or refuses the loss."""
