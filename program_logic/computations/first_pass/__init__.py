"""The first pass: one federated computation that describes a population without collecting its rows."""
