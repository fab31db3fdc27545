"""The feature config, and the preprocessing that turns decoded rows into the model's columns."""
