"""Naming, ordering and grouping the methods of a results table."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from procgen_kit.errors import InputError, suggest
from procgen_kit.reports.results import ResultsWarning
from procgen_kit.reports.style import natural_order


def label_methods(
    table: pd.DataFrame,
    names: Mapping[str, str] | Sequence[str] | None = None,
    *,
    group_by: str | Sequence[str] = (),
) -> pd.DataFrame:
    """Return the table with a new `method` column, whose order decides each method's colour.

    Args:
        table: A table from `load_results`.
        names: The methods to keep, in order, or a mapping from each to its name in the figures.
            Methods that get the same name are pooled.
        group_by: Columns such as "config.lr". Each combination of their values becomes a method,
            such as "lr=0.001", before `names` applies.
    """
    methods, order = table["method"].astype(str), method_order(table)
    if keys := list(dict.fromkeys([group_by] if isinstance(group_by, str) else group_by)):
        methods = _titles(table, keys)
        order = sorted(methods.unique(), key=natural_order)
    if names is not None:
        names = [names] if isinstance(names, str) else names
        renamed = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
        for name in renamed:
            if name not in order:
                raise InputError(f"there is no method '{name}'.{suggest(name, order)}")
        methods, order = methods.map(renamed), list(dict.fromkeys(renamed.values()))
    labelled = table.assign(method=pd.Categorical(methods, order, ordered=True))
    labelled = labelled[labelled["method"].notna()]
    _warn_of_pooling(table.assign(pooled=methods)[table["counted"]])
    return labelled


def method_order(table: pd.DataFrame) -> list[str]:
    """Return the methods in order, with those that a filter has removed, so that colours stay."""
    if isinstance(table["method"].dtype, pd.CategoricalDtype):
        return list(table["method"].cat.categories)
    return sorted(table["method"].dropna().unique(), key=lambda name: natural_order(str(name)))


def check_columns(table: pd.DataFrame, *names: str) -> None:
    for name in names:
        if name not in table:
            raise InputError(f"the results have no column '{name}'.{suggest(name, table)}")


def _titles(table: pd.DataFrame, keys: Sequence[str]) -> Any:
    check_columns(table, *keys)
    runs = table.drop_duplicates(["folder", *keys])
    if runs["folder"].duplicated().any():
        raise InputError(f"cannot group by {', '.join(keys)}: the value changes within a run.")
    short = [key.rpartition(".")[2] for key in keys]
    prefixes = [
        "" if key in ("experiment", "method") else f"{name if short.count(name) == 1 else key}="
        for key, name in zip(keys, short, strict=True)
    ]
    titles = {
        folder: ", ".join(p + _text(value) for p, value in zip(prefixes, values, strict=True))
        for folder, *values in runs[["folder", *keys]].itertuples(index=False)
    }
    return table["folder"].map(titles)


def _text(value: Any) -> str:
    if pd.isna(value):
        return "null"
    if pd.api.types.is_bool(value):
        return str(value).lower()
    # pandas turns whole numbers into floats in a column with gaps.
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _warn_of_pooling(table: pd.DataFrame) -> None:
    """Warn where runs with different settings will be taken for seeds of one method."""
    pooled = table.drop_duplicates(["pooled", "game", "method"]).groupby(["pooled", "game"])
    mixed = {name: list(each["method"]) for (name, _), each in pooled if len(each) > 1}
    for name, methods in mixed.items():
        message = f"'{name}' pools runs with different settings: {'; '.join(map(str, methods))}."
        warnings.warn(message, ResultsWarning, stacklevel=3)
