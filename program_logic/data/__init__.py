"""From paths to sparse rows: listing, reading, decoding and preprocessing."""
