"""From the sites' sums to the mean update, by steps that stack."""
