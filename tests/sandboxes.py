"""Skipping the tests that need a sandbox where there can be none."""

import pytest

from procgen_kit.grading import bubblewrap

CAUSE = bubblewrap.why_unavailable()
needs_bubblewrap = pytest.mark.skipif(bool(CAUSE), reason=f"needs bubblewrap: {CAUSE}")
