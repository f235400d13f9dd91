"""The one layer that knows RLlib's classes. A contract test pins what it assumes of them."""
