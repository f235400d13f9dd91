"""The mutation operators: a selection of Cosmic Ray's, and some that remove a mechanism.

Cosmic Ray replaces each operator with every other. Most of those mutants, such as a bit shift of
a tensor, only raise a type error, and would inflate the score. So each operator gets its opposite,
and each ordering also gets its off-by-one.
"""

from collections.abc import Iterator
from typing import Any

import parso
from cosmic_ray.operators.operator import Operator
from cosmic_ray.plugins import get_operator

_BINARY = ("Add_Sub", "Sub_Add", "Mul_Div", "Div_Mul", "Pow_Mul", "FloorDiv_Mul", "Mod_FloorDiv")
_COMPARISONS = (
    *("Eq_NotEq", "NotEq_Eq", "Is_IsNot", "IsNot_Is"),
    *("Lt_GtE", "LtE_Gt", "Gt_LtE", "GtE_Lt", "Lt_LtE", "LtE_Lt", "Gt_GtE", "GtE_Gt"),
)
_COSMIC_RAY = (
    *(f"ReplaceBinaryOperator_{pair}" for pair in _BINARY),
    *(f"ReplaceComparisonOperator_{pair}" for pair in _COMPARISONS),
    *(f"ReplaceUnaryOperator_Delete_{name}" for name in ("USub", "Invert", "Not")),
    *("ReplaceTrueWithFalse", "ReplaceFalseWithTrue", "ReplaceAndWithOr", "ReplaceOrWithAnd"),
    *("ReplaceBreakWithContinue", "ReplaceContinueWithBreak"),
    *("AddNot", "NumberReplacer", "ZeroIterationForLoop"),
)
_ELEMENTWISE = {
    *("detach", "clamp", "clamp_", "clamp_min", "clamp_max", "clip", "masked_fill", "abs", "sign"),
    *("exp", "log", "sqrt", "rsqrt", "square", "tanh", "sigmoid", "relu", "softmax", "log_softmax"),
}
_PAIRS = {"min": "max", "amin": "amax", "argmin": "argmax", "minimum": "maximum", "mean": "sum"}
_OPPOSITES = _PAIRS | {second: first for first, second in _PAIRS.items()}


def _code(nodes: list[Any]) -> str:
    return "".join(node.get_code() for node in nodes)


class Rewrite(Operator):
    """An operator that is defined by the source text that may replace a node."""

    def rewrites(self, node: Any) -> Iterator[str]:
        raise NotImplementedError

    def mutation_positions(self, node: Any) -> list[Any]:
        return [(node.start_pos, node.end_pos) for _ in self.rewrites(node)]

    def mutate(self, node: Any, index: int) -> Any:
        text = list(self.rewrites(node))[index].lstrip()
        return parso.python.tree.Name(text, node.start_pos, node.get_first_leaf().prefix)

    @classmethod
    def examples(cls) -> tuple[()]:
        return ()


class RemoveOperand(Rewrite):
    """Drops a term of a sum, a factor of a product, or one side of `&` or `|`."""

    def rewrites(self, node: Any) -> Iterator[str]:
        if node.type not in ("arith_expr", "term", "and_expr", "expr"):
            return
        parts = node.children
        if parts[1].value in ("+", "*", "&", "|"):
            yield _code(parts[2:])
        elif parts[1].value == "-":
            yield _code(parts[1:])
        for at in range(1, len(parts), 2):
            if parts[at].value != "@":
                yield _code(parts[:at] + parts[at + 2 :])


class RemoveMethodCall(Rewrite):
    """Drops a call that keeps a tensor's shape, such as `.detach()` or `.clamp(...)`."""

    def rewrites(self, node: Any) -> Iterator[str]:
        if node.type not in ("atom_expr", "power"):
            return
        parts = node.children
        for at in range(1, len(parts) - 1):
            name, owner = parts[at].get_code().strip(), _code(parts[:at]).split()[-1]
            is_function = owner in ("torch", "np", "math") or owner.endswith("functional")
            if name.startswith(".") and name[1:] in _ELEMENTWISE and not is_function:
                yield _code(parts[:at] + parts[at + 2 :])


class RemoveStatement(Rewrite):
    """Drops a call, or an assignment that changes something: `x += y`, `x[i] = y`, `x = f(x)`."""

    def rewrites(self, node: Any) -> Iterator[str]:
        if node.parent.type != "simple_stmt":
            return
        if node.type == "atom_expr" or (node.type == "expr_stmt" and self._is_update(node)):
            yield "pass"

    @staticmethod
    def _is_update(node: Any) -> bool:
        target, sign, *_ = node.children
        if sign.type != "operator":  # An annotated assignment defines a name.
            return False
        function = node.search_ancestor("funcdef")
        if sign.value != "=":
            return True
        if function is None:
            return False
        if target.type != "name":
            is_part = target.type == "atom_expr"
            return is_part and (function.name.value != "__init__" or "[" in target.get_code())
        uses = node.get_root_node().get_used_names()[target.value]
        return any(function.start_pos < use.start_pos < node.start_pos for use in uses)


class SwapReduction(Rewrite):
    """Swaps a minimum with a maximum, or a mean with a sum."""

    def rewrites(self, node: Any) -> Iterator[str]:
        if node.type == "name" and node.value in _OPPOSITES and node.get_next_leaf() == "(":
            is_builtin = node.get_previous_leaf() != "."
            if not is_builtin or node.value in ("min", "max"):
                yield _OPPOSITES[node.value]


def operators() -> list[Operator]:
    own = (RemoveOperand, RemoveMethodCall, RemoveStatement, SwapReduction)
    return [kind() for kind in (*(get_operator(f"core/{name}") for name in _COSMIC_RAY), *own)]
