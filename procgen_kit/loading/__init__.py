"""From a file, a dict or a stored experiment to trials: load, translate and validate."""
