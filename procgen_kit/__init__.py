"""The engine of procgen-kit. Plug-ins import `procgen_kit.api`; every other module is private."""
