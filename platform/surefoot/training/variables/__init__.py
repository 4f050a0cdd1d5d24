"""The script's own variables: which have changed, and how another worker gets them."""
