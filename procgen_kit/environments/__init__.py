"""The vector env interface, and its adapters for EnvPool and Gymnasium."""
