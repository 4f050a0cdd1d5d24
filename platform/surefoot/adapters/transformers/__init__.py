"""The Hugging Face `Trainer`, and its subclasses."""
