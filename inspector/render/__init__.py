"""Results as text, JSON and HTML. Nothing here reads a checkpoint."""
