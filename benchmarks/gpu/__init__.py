"""A step's time and peak memory on GPUs, beside DDP's. Needs neither Ray nor a network."""
