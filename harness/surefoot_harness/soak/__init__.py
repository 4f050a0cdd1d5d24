"""`surefoot soak`: random faults against real jobs, on a private cluster of this machine."""
