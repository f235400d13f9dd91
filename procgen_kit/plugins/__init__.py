"""Finding the workspace's algorithms, models, envs and callbacks by name."""
