"""Recorded play: reading, writing, and drawing samples from it."""
