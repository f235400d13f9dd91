"""Which code is mutated, and how a mutant replaces the original in a running process."""

import ast
import copy
import difflib
import hashlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import parso

from benchmarks.mutation.operators import Rewrite, operators

_STORAGE_METHODS = ("state_dict", "load_state_dict")
_VALIDATOR = re.compile(r"_?(check|require)(_|$)")
_NOT_MATHEMATICS = re.compile(r"(notify|self\._note_time|super\(\)\.__init__|_?require_\w+)\(")
_PLUMBING_KEYWORDS = ("strict", "persistent", "device", "dtype", "non_blocking")


@dataclass(frozen=True)
class Mutant:
    """One change to a function, or to a module's numeric constant."""

    file: Path
    name: str
    """The function's qualified name, or the constant's name."""
    line: int
    reached_by: frozenset[int]
    """A test that runs any of these lines may notice the change."""
    original: str
    """The source of the whole function or assignment."""
    mutated: str
    is_constant: bool

    @property
    def key(self) -> str:
        """Stays the same while the function's source does."""
        return hashlib.sha1(f"{self.name}{self.original}{self.mutated}".encode()).hexdigest()

    def diff(self) -> str:
        lines = difflib.unified_diff(self.original.splitlines(), self.mutated.splitlines(), n=0)
        changed = [line for line in list(lines)[2:] if not line.startswith("@@")]
        return "\n".join(f"  {line[0]} {line[1:].strip()}" for line in changed)

    def apply(self, module: ModuleType, functions: list[FunctionType]) -> None:
        """Rebind the constant wherever it was imported, or replace the code of the `functions`."""
        if self.is_constant:
            importers = {name: holders(module, name) for name in self.name.split(", ")}
            exec(self.mutated, vars(module))
            for name, modules in importers.items():
                for each in modules:
                    setattr(each, name, getattr(module, name))
        for function in functions:
            function.__code__ = self._compiled(function.__code__)

    def is_valid(self) -> bool:
        """Whether it is Python. `if not name := value` is not, for example."""
        try:
            self._tree()
        except SyntaxError:
            return False
        return True

    def _tree(self) -> Any:
        owner = self.name.split(".")[-2:-1]
        return ast.parse(f"class {owner[0]}:\n{self.mutated}" if owner else self.mutated)

    def _compiled(self, original: CodeType) -> CodeType:
        tree = self._tree()
        if original.co_freevars:  # The closure must stay, even if the mutant lost its super().
            tree.body[0].body[0].body += ast.parse("if False: __class__").body
        code = compile(tree, str(self.file), "exec")
        for name in self.name.split(".")[-2:]:
            code = next(c for c in code.co_consts if getattr(c, "co_name", None) == name)
        return code


def holders(module: ModuleType, name: str) -> list[ModuleType]:
    """Return `module`, and each loaded module that has imported this constant from it."""
    if name.startswith("_"):
        return [module]
    value, loaded = getattr(module, name), list(sys.modules.values())
    return [each for each in loaded if getattr(each, "__dict__", {}).get(name) is value]


def mutants_of(file: Path) -> list[Mutant]:
    """Every distinct mutant of the file's functions and numeric constants, in source order."""
    source, found = file.read_text(), dict[str, Mutant]()
    lines, module, every_operator = source.splitlines(True), parso.parse(source), operators()
    for name, unit in _units(module):
        first, is_constant = unit.start_pos[0], unit.type != "funcdef"
        original = "".join(lines[first - 1 : unit.get_last_leaf().start_pos[0]])
        for node in _mutable_nodes(unit if is_constant else unit.children[-1]):
            for operator in every_operator:
                for index, (start, _) in enumerate(_positions(operator, node)):
                    text = _mutated_code(operator, node, index)
                    begin, end = (
                        sum(map(len, lines[first - 1 : row - 1])) + column
                        for row, column in (node.start_pos, node.end_pos)
                    )
                    mutated = original[:begin] + text + original[end:]
                    reach = _uses(module, unit) if is_constant else _lines_of(node, start[0])
                    mutant = Mutant(file, name, start[0], reach, original, mutated, is_constant)
                    found.setdefault(mutant.key, mutant)
    return sorted(filter(Mutant.is_valid, found.values()), key=lambda mutant: mutant.line)


def _positions(operator: Any, node: Any) -> list[Any]:
    if node.type == "factor" and node.get_code(include_prefix=False) == "-1":
        return []  # As an axis, 1 is mostly the same. The number itself is still mutated.
    positions = list(operator.mutation_positions(node))
    return positions[:1] if node.type == "number" else positions  # n + 1, without n - 1.


def _mutated_code(operator: Any, node: Any, index: int) -> str:
    # Cosmic Ray's operators change a node in place, so they get a copy of it.
    is_pure = isinstance(operator, Rewrite)
    twin = node if is_pure else copy.deepcopy(node, {id(node.parent): node.parent})
    code: str = operator.mutate(twin, index).get_code()
    return code.removeprefix(node.get_first_leaf().prefix).lstrip(" ")


def _units(scope: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Functions and constants, without config classes, validators and checkpoint methods."""
    for function in scope.iter_funcdefs():
        name = function.name.value
        if name not in _STORAGE_METHODS and not _VALIDATOR.match(name):
            yield prefix + name, function
    for inner in scope.iter_classdefs():
        if not inner.name.value.endswith(("Config", "Options")):
            yield from _units(inner, f"{prefix}{inner.name.value}.")
    for statement in scope.children if scope.type == "file_input" else ():
        if statement.type == "simple_stmt" and statement.children[0].type == "expr_stmt":
            names = [name.value for name in statement.children[0].get_defined_names()]
            if names and all(name.isupper() for name in names):
                yield ", ".join(names), statement


def _mutable_nodes(node: Any) -> Iterator[Any]:
    if not _is_left_out(node):
        yield node
        children = getattr(node, "children", [])
        for child in children[2:] if node.type == "annassign" else children:
            yield from _mutable_nodes(child)


def _is_left_out(node: Any) -> bool:
    """Whether the node is validation, a message, a signature or a plumbing argument."""
    if node.type == "if_stmt":
        body = node.children[3]
        return len(node.children) == 4 and all(map(_is_left_out, body.children[1:]))
    if node.type == "simple_stmt":
        first = node.children[0]
        is_check = first.type in ("raise_stmt", "assert_stmt")
        return is_check or bool(_NOT_MATHEMATICS.match(first.get_code(include_prefix=False)))
    if node == "**":  # It is also how a mapping is unpacked.
        return bool(node.parent.type != "power")
    if node.type == "argument":
        return getattr(node.children[0], "value", None) in _PLUMBING_KEYWORDS
    is_return_type = node.parent.type == "funcdef" and node.type != "suite"
    return is_return_type or node.type in ("fstring", "parameters")


def _lines_of(node: Any, line: int) -> frozenset[int]:
    statement = node.search_ancestor("simple_stmt")
    if statement is None:  # The head of an `if`, a loop or a `with`.
        head = node if node.type.endswith("_stmt") else node.parent
        return frozenset({line, head.start_pos[0]})
    return frozenset(range(statement.start_pos[0], statement.end_pos[0]))


def _uses(module: Any, assignment: Any) -> frozenset[int]:
    names = assignment.children[0].get_defined_names()
    uses = [use for name in names for use in module.get_used_names()[name.value]]
    inside = [use for use in uses if use.search_ancestor("funcdef")]
    return frozenset(line for use in inside for line in _lines_of(use, use.line))
