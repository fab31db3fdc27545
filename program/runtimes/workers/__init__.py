"""The parts of the runtimes on workers: addresses, certificates and connections."""
