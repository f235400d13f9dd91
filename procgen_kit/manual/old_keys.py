"""docs/old-keys.md: what becomes of Ray 0.8's keys."""

from collections import defaultdict

from procgen_kit.compat import keys
from procgen_kit.compat.keys import Inert, Renamed, Rule

_INTRODUCTION = """\
# Old keys

What becomes of keys from Ray 0.8 and later RLlib. A key that is not listed either means what it
did, as in [Experiment files](experiments.md), or is refused as unknown. Inert keys are named in one
notice. [Migration](migration.md) covers the rest of a move.

This page is made by `python -m procgen_kit.manual` from `procgen_kit/compat/keys.py`.
"""


def _fate(rule: Rule) -> str:
    if isinstance(rule, Renamed):
        return f"Honoured as `{rule.to}`. {rule.note}".rstrip()
    if isinstance(rule, Inert):
        return f"Inert: {rule.why}."
    values = [f"`{value}`" for value in rule.values if value not in keys.OFF]
    allowed = " or ".join(["off or empty"] * (len(values) < len(rule.values)) + values)
    return f"Inert if {allowed}, and otherwise refused. {rule.instead}"


def page() -> str:
    lines = [_INTRODUCTION]
    for section, rules in keys.SECTIONS.items():
        rows = defaultdict(list)
        for key, rule in rules.items():
            rows[_fate(rule)].append(f"`{key}`")
        title = f"Under `{section}`" if section else "Under the experiment's name"
        lines += [f"## {title}\n", "| Keys | What happens |", "|---|---|"]
        lines += [f"| {', '.join(names)} | {fate} |" for fate, names in rows.items()] + [""]
    passed = ", ".join(f"`{key}`" for key in sorted(keys.KNOWN_TO_RLLIB))
    return "\n".join(
        [*lines, f"With `run: rllib/<Name>`, these go to RLlib as they are: {passed}."]
    )
