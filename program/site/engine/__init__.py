"""TFF's own worker, the *engine*: its sandbox, and how computations are run on it."""
