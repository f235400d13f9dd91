"""A run's folder: making it, keeping it up to date and resuming from it. Imports no Ray."""
