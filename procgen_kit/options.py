"""Typed options, and validation messages that name the key, the cause and the fix."""

import contextlib
import os
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from procgen_kit.errors import InputError, suggest
from procgen_kit.layout import PRETRAINED


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


FilePath = Annotated[str, Field(min_length=1), AfterValidator(_absolute)]
"""Made absolute, so that it means the same in every process and in a checkpoint."""
CheckpointPath = Annotated[
    str,
    Field(min_length=1),
    AfterValidator(lambda path: path if path.startswith(PRETRAINED) else _absolute(path)),
]
"""A `FilePath`, or `pretrained:GAME`."""


@dataclass(frozen=True)
class Added:
    """Marks an option that release 1 lacked: `pad: Annotated[int, Added(before=4)] = 12`."""

    before: Any
    """The value, as JSON, that a stored experiment without the key ran with."""
    affects_procgen: bool = True
    """If false, the option is left out of a grade's name, whatever its value."""


@dataclass(frozen=True)
class Fixed:
    """Marks an option that gives stored weights their meaning, so that `restore` cannot change it.

    It covers all the keys of a section, except those that are marked `Fixed(False)`.
    """

    is_fixed: bool = True


class Options(BaseModel):
    """The keys that one part of an experiment file accepts. Any other key is an error."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        protected_namespaces=(),
        serialize_by_alias=True,
        defer_build=True,
    )

    unavailable: ClassVar[dict[str, str]] = {}
    """Inherited keys that must stay at their defaults, each with the reason. Bases' count too."""

    @classmethod
    def parse(cls, values: Any, key: str) -> Self:
        """Validate `values`. An InputError names each fault below the dotted `key`."""
        return parse_options(cls, values, key)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_boolean_for_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and info.field_name:
            types = _leaf_types(cls.model_fields[info.field_name].annotation)
            if bool not in types and types & {int, float}:
                raise ValueError("should be a number")
        return value

    @model_validator(mode="after")
    def _refuse_unavailable(self) -> Self:
        for key, reason in unavailable_keys(type(self)).items():
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} is not available, since {reason}. Remove it")
        return self


def unavailable_keys(options: type[Options]) -> dict[str, str]:
    each = (vars(base).get("unavailable", {}) for base in reversed(options.__mro__))
    return {key: why for keys in each for key, why in keys.items() if key in options.model_fields}


class AnyOptions(Options):
    """For code that takes any keywords, and so has to judge them itself."""

    model_config = ConfigDict(extra="allow")


def is_open(options: type[Options]) -> bool:
    return options.model_config.get("extra") == "allow"


MarkT = TypeVar("MarkT")
OptionsT = TypeVar("OptionsT", bound=Options)


def option_names(options: type[Options]) -> list[str]:
    """The keys as a file spells them."""
    return [field.alias or name for name, field in options.model_fields.items()]


def added_options(options: type[Options]) -> dict[str, Any]:
    """Return the keys that are marked as `Added`, each with its earlier value."""
    return {key: mark.before for key, mark in _marks(options, Added).items()}


def fixed_options(options: type[Options], is_fixed: bool = True) -> list[str]:
    """Return the keys that are marked as `Fixed(is_fixed)`."""
    return [key for key, mark in _marks(options, Fixed).items() if mark.is_fixed == is_fixed]


def _marks(options: type[Options], kind: type[MarkT]) -> dict[str, MarkT]:
    """Return each key's mark. A field that is declared again without one keeps its base's."""
    return {
        field.alias or name: mark
        for base in reversed(options.__mro__)
        if issubclass(base, Options)
        for name, field in base.model_fields.items()
        if name in options.model_fields
        for mark in field.metadata
        if isinstance(mark, kind)
    }


def options_without_effect_on_procgen(options: type[Options]) -> set[str]:
    """Return the added keys that cannot change a graded run."""
    return {key for key, mark in _marks(options, Added).items() if not mark.affects_procgen}


def nested_options(options: type[Options]) -> dict[str, type[Options]]:
    """Return the keys that hold a section of their own, each with that section's class."""
    return {
        field.alias or name: nested
        for name, field in options.model_fields.items()
        for nested in _leaf_types(field.annotation)
        if issubclass(nested, Options)
    }


def parse_options(options: type[OptionsT], values: Any, key: str) -> OptionsT:
    """Validate `values`, which stand at the dotted `key` of an experiment."""
    try:
        return options.model_validate(values)
    except ValidationError as error:
        # A union fails once for each member. The deepest failure is the one that was meant.
        by_key: dict[str, str] = {}
        for detail in sorted(error.errors(), key=lambda detail: -len(detail["loc"])):
            path, owner = _locate(options, detail["loc"])
            by_key.setdefault(".".join(filter(None, [key, *path])), _explain(detail, owner))
        lines = [f"{place}: {cause}" if place else cause for place, cause in by_key.items()]
        raise InputError("\n  and ".join(lines)) from None


def as_mapping(value: Any, key: str) -> dict[str, Any]:
    """A section of a file as a new dict. A section with nothing under it is empty."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f"{key}: should hold indented 'key: value' lines, not {value!r:.60}.")
    return dict(value)


def _leaf_types(annotation: Any) -> set[type]:
    if arguments := typing.get_args(annotation):
        return set().union(*map(_leaf_types, arguments))
    return {annotation} if isinstance(annotation, type) else set()


def _locate(options: type[Options], location: tuple[Any, ...]) -> tuple[list[str], type[Options]]:
    """The keys in pydantic's `location`, without its union tags, and the last key's class."""
    path = [str(part) for part in location[:1]]
    if len(location) > 1 and (field := options.model_fields.get(path[0])):
        for nested in _leaf_types(field.annotation):
            if issubclass(nested, Options):
                rest, owner = _locate(nested, location[1:])
                return path + rest, owner
    return path, options


def _explain(detail: ErrorDetails, owner: type[Options]) -> str:
    given = detail["input"]
    if detail["type"] == "extra_forbidden":
        names = option_names(owner)
        hint = suggest(str(detail["loc"][-1]), names) if names else " This section takes no keys."
        return f"unknown key.{hint or ' `procgen-kit check` on a valid file shows every key.'}"
    if detail["type"] == "missing":
        return "is required but missing."
    cause = detail["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    if not detail["loc"]:
        return f"{cause}."
    hint = ""
    if detail["type"] == "literal_error":
        choices = detail["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        hint = suggest(str(given), choices, list_up_to=0)
    return f"{cause}, but is {given!r:.60}.{hint}"


def unquoted(value: Any) -> Any:
    """A number in quotes as that number, and anything else as it is."""
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value
