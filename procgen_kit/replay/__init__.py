"""Replay: storage, ways of drawing from it, and the base class of algorithms that use it."""
