"""Secure aggregation (Bonawitz et al., 2017): sites mask their shares so that only the total can be read."""
