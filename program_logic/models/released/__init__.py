"""A released model: its files, its inputs, and scoring a file with it."""
