"""The output folder: checkpoints, metrics, the released model and the report."""
