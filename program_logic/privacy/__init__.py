"""Client-level differential privacy for training and statistics."""
