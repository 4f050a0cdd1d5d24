"""How workers keep one model between them: the `Strategy` seam, and one module for each."""
