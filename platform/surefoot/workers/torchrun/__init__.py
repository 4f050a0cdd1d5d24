"""A worker for `kind: torchrun`: it runs the script as one rank."""
