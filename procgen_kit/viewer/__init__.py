"""The local page of `procgen-kit watch` and `procgen-kit play`."""
