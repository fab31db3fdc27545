"""The parts of the embedded runtime: graphs run in this process, and the cache of parsed clients."""
