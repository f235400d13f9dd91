"""The 16 Procgen games, as a vector env and as Gymnasium envs. Imports no torch and no Ray."""
