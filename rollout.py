#!/usr/bin/env python3
"""`procgen-kit rollout`, with this folder as the workspace."""

from pathlib import Path

from procgen_kit.cli.app import main

if __name__ == "__main__":
    main("rollout", workspace=Path(__file__).parent)
