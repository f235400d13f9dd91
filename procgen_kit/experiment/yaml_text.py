"""Reading YAML the way that people write it, within limits that no real file comes near."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from procgen_kit.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000
"""After aliases are expanded."""

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9][0-9_]*"
# Unlike YAML 1.1: 5e-4 is a number, 010 is ten, None is null, dates and 1:30 are text, and a
# comma after a constant, as copied from a Python dict, is dropped.
_SCALARS = {
    "null": r"(~|null|Null|NULL|None),?|",
    "bool": r"(?i:true|false|yes|no|on|off),?",
    "int": rf"[-+]?{_DIGITS},?",
    "float": rf"[-+]?({_DIGITS}\.?[0-9_]*|\.{_DIGITS})([eE][-+]?[0-9]+)?,?|[-+]?\.(?i:inf|nan)",
    "merge": "<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[Any] = {  # type: ignore[misc]
        None: [(_TAG + tag, re.compile(rf"(?:{pattern})\Z")) for tag, pattern in _SCALARS.items()]
    }

    def __init__(self, text: str | bytes, notices: list[str]) -> None:
        super().__init__(text)
        self._notices = notices
        self._depth = 0
        self._extents: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Also measures each node as it will be once its aliases are expanded."""
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        self._check_extent(0, self._depth)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            if id(node) not in self._extents:
                raise InputError(
                    f"line {self.line + 1}: an alias refers to a section that holds it."
                )
            return node
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
            self._note_repeats(node)
        extents = [self._extents[id(child)] for child in children]
        values, depth = 1 + sum(v for v, _ in extents), 1 + max((d for _, d in extents), default=0)
        self._check_extent(values, depth)
        self._extents[id(node)] = values, depth
        return node

    def _check_extent(self, values: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise InputError(f"line {self.line + 1}: is nested more than {MAX_DEPTH} deep.")
        if values > MAX_VALUES:
            raise InputError(
                f"holds more than {MAX_VALUES:,} values once its aliases are expanded."
            )

    def _note_repeats(self, node: yaml.MappingNode) -> None:
        seen: dict[str, tuple[int, yaml.Node]] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag == _TAG + "merge":
                continue
            line = key.start_mark.line + 1
            if key.value in seen:
                earlier_line, earlier = seen[key.value]
                if self.construct_object(earlier, True) != self.construct_object(value, True):
                    self._notices.append(
                        f"'{key.value}' has different values on lines {earlier_line} and {line}."
                        " The later one counts."
                    )
            seen[key.value] = line, value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Hashable, Any]:
        if not isinstance(node, yaml.MappingNode):
            raise InputError(f"line {node.start_mark.line + 1}: is tagged !!map but is none.")
        self.flatten_mapping(node)
        mapping: dict[Hashable, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"line {key.start_mark.line + 1}: a key should be a plain name.")
            mapping[key.value] = self.construct_object(value, deep)
        return mapping


def _scalar(convert: Any) -> Any:
    return lambda loader, node: convert(loader.construct_scalar(node).rstrip(",").lower())


_Loader.yaml_constructors = {
    **{tag: yaml.SafeLoader.yaml_constructors[tag] for tag in (None, _TAG + "null", _TAG + "str")},
    _TAG + "seq": lambda loader, node: loader.construct_sequence(node),
    _TAG + "map": lambda loader, node: loader.construct_mapping(node),
    _TAG + "bool": _scalar(yaml.SafeLoader.bool_values.__getitem__),
    _TAG + "int": _scalar(lambda text: int(text.replace("_", ""))),
    _TAG + "float": _scalar(lambda text: float(re.sub(r"_|\.(?=inf|nan)", "", text))),
}


def parse_yaml(text: str | bytes, notices: list[str] | None = None) -> Any:
    """Plain values only: dicts with text keys, lists, text, numbers, booleans and None."""
    try:
        return _Loader(text, [] if notices is None else notices).get_single_data()
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        hint = " Indent with spaces, not tabs." if "\\t" in cause else ""
        if "\xa0" in (getattr(error.problem_mark, "buffer", None) or ""):
            hint += " It has no-break spaces, as text from a web page may. Use plain ones."
        raise InputError(f"{line}is not valid YAML: {cause}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"is not text ({error.reason}). Save it as UTF-8.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"holds a value that cannot be read: {error!s:.100}") from None


def read_yaml(file: Path, notices: list[str]) -> Any:
    try:
        with file.open("rb") as stream:
            text = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from None
    if len(text) > MAX_BYTES:
        raise InputError(f"is larger than {MAX_BYTES // 1024} KiB, so it is no experiment file.")
    return parse_yaml(text, notices)


class _Dumper(yaml.SafeDumper):
    """Quotes any text that `parse_yaml` would take for something else."""

    yaml_implicit_resolvers: ClassVar[Any] = (  # type: ignore[misc]
        yaml.SafeDumper.yaml_implicit_resolvers | _Loader.yaml_implicit_resolvers
    )


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
