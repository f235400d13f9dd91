#!/usr/bin/env python3
"""`procgen-kit train`, with this folder as the workspace."""

from pathlib import Path

from procgen_kit.cli.app import main

if __name__ == "__main__":
    main("train", workspace=Path(__file__).parent)
