"""The parts of a round that see a site's rows."""
