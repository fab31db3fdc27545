"""Models, tasks and serving. Nothing here imports TFF."""
