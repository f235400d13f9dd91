"""Mutation testing of the losses and updates: `python -m benchmarks.mutation --help`."""
