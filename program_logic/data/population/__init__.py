"""Which clients there are, and how to split one file into clients."""
