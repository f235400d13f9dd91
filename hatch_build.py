"""Puts the default workspace inside the wheel's one package. An editable install needs no copy."""

import runpy
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class DefaultWorkspace(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            for name in runpy.run_path(f"{self.root}/procgen_kit/plugins/workspace.py")["CONTENTS"]:
                build_data["force_include"][name] = f"procgen_kit/default_workspace/{name}"
