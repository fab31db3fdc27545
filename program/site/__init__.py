"""A site's side of a run across hosts."""
