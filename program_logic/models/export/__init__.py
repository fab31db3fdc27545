"""A released model in formats that need no TensorFlow."""
