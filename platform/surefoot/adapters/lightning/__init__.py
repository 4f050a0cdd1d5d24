"""Lightning's `Trainer`, under either import name. `pl` is the package that the script imports."""
