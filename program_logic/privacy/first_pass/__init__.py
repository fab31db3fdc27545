"""The first pass of a private run: all that it finds comes from noisy queries about bounded sums."""
