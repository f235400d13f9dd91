"""Rolling out a saved policy."""
