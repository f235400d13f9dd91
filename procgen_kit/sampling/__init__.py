"""Playing a policy in a vector env and filling dense arrays. Imports no Ray."""
