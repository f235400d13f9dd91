"""Generates docs/old-keys.md: what becomes of Ray 0.8's keys."""

from collections import defaultdict

from procgen_kit.compat import keys
from procgen_kit.compat.keys import Conditional, Inert, Renamed, Rule

_INTRODUCTION = """\
# Old keys

This page says what the kit does with keys from Ray 0.8 and later RLlib. An unlisted key either
means what it did, as in [Experiment files](experiments.md), or is refused as unknown. Inert keys,
which have no effect here, are named in one notice.
[Migration](migration.md) covers the rest of a move.

This page is made by `python -m procgen_kit.manual` from `procgen_kit/compat/keys.py`.
"""


def _describe(rule: Rule) -> str:
    if isinstance(rule, Conditional):
        there = _describe(rule.rule)
        return f"{rule.condition.value}: {there[0].lower()}{there[1:]} Elsewhere inert."
    if isinstance(rule, Renamed):
        return f"Honoured as `{rule.to}`. {rule.note}".rstrip()
    if isinstance(rule, Inert):
        return f"Inert: {rule.why}."
    if not rule.values:
        return f"Refused. {rule.instead}"
    values = [f"`{value}`" for value in rule.values if value not in keys.OFF]
    allowed = " or ".join(["off or empty"] * (len(values) < len(rule.values)) + values)
    return f"Inert if {allowed}, and otherwise refused. {rule.instead}"


def page() -> str:
    lines, tables = [_INTRODUCTION], {}
    for section, rules in keys.SECTIONS.items():
        tables[f"Under `{section}`" if section else "Under the experiment's name"] = rules
        if section == "config":
            tables["Under `config`, for IMPALA and APPO"] = keys.IMPALA
            tables["Under `config`, for DQN, APEX and others with replay"] = keys.OFF_POLICY
    for title, rules in tables.items():
        rows = defaultdict(list)
        for key, rule in rules.items():
            rows[_describe(rule)].append(f"`{key}`")
        lines += [f"## {title}\n", "| Keys | What happens |", "|---|---|"]
        lines += [f"| {', '.join(names)} | {fate} |" for fate, names in rows.items()] + [""]
    passed = ", ".join(f"`{key}`" for key in sorted(keys.KNOWN_TO_RLLIB))
    stock = (
        f"With `run: rllib/<Name>` or `APPO`, these go to RLlib as they are: {passed}. So do"
        " `broadcast_interval`, the learner queue's keys, and the keys of `model` that RLlib's"
        " networks have."
    )
    return "\n".join([*lines, stock])
