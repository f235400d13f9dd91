"""The example to copy for a preprocessor."""

from typing import Any

from procgen_kit.api import Preprocessor


class MyPreprocessorClass(Preprocessor):
    """Leaves each observation as it is."""

    def transform(self, observation: Any) -> Any:
        return observation
