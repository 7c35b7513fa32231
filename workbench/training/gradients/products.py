"""Matrix products."""

import string
from typing import Any

import onnx_ir as ir

from workbench.optimizer.nodes import attribute, operand
from workbench.training.backward import Backward, NoGradient, Rule, Value


def _matmul(g: Backward, node: ir.Node, dy: Value) -> list[Value]:
    a, b = node.inputs
    left, right = g.rank(a), g.rank(b)
    if right == 2:  # a layer: the leading axes are all one batch
        rows, d_rows = g.Flatten(a, axis=-1), g.Flatten(dy, axis=-1)
        return [g.shaped_as(g.Gemm(d_rows, b, transB=1), a), g.Gemm(rows, d_rows, transA=1)]
    if min(left, right) == 1:
        terms = ("k" if left == 1 else "...ik", "k" if right == 1 else "...kj")
        return _einsum_gradients(
            g, node, dy, f"{','.join(terms)}->{'...' * (left + right > 2)}{'i' * (left > 1)}{'j' * (right > 1)}"
        )
    y = node.outputs[0]
    batch = (g.facts[y].shape or ())[:-2]
    products = g.MatMul(dy, g.swapped(b, right)), g.MatMul(g.swapped(a, left), dy)
    shapes: list[Any] = [g.facts[value].shape for value in (a, b)]
    return [
        g.unbroadcast(dx, x, y, (own, (*batch, *own[-2:]))) for x, dx, own in zip((a, b), products, shapes, strict=True)
    ]


def _gemm(g: Backward, node: ir.Node, dy: Value) -> list[Any]:
    a, b, c = (operand(node, index) for index in range(3))
    ta, tb, alpha = attribute(node, "transA", 0), attribute(node, "transB", 0), attribute(node, "alpha")
    da = g.Gemm(b, dy, transA=tb, transB=1, alpha=alpha) if ta else g.Gemm(dy, b, transB=1 - tb, alpha=alpha)
    db = g.Gemm(dy, a, transA=1, transB=ta, alpha=alpha) if tb else g.Gemm(a, dy, transA=1 - ta, alpha=alpha)
    return [da, db, c and g.Mul(g.unbroadcast(dy, c, node.outputs[0]), attribute(node, "beta", 1.0))]


def _einsum_gradients(g: Backward, node: ir.Node, dy: Value, equation: str = "") -> list[Value]:
    """An operand's gradient is the same sum, with that operand and the result swapped."""
    terms, result = _spelled_out(
        (equation or attribute(node, "equation")).replace(" ", ""), list(map(g.rank, node.inputs))
    )
    gradients = []
    for index, (term, x) in enumerate(zip(terms, node.inputs, strict=True)):
        if len(set(term)) < len(term):
            raise NoGradient("an operand repeats an index")
        others = [result, *terms[:index], *terms[index + 1 :]]
        kept = "".join(letter for letter in term if letter in "".join(others))
        dx = g.Einsum(dy, *node.inputs[:index], *node.inputs[index + 1 :], equation=f"{','.join(others)}->{kept}")
        if kept != term:  # axes that were only summed over
            dx = g.Unsqueeze(dx, [axis for axis, letter in enumerate(term) if letter not in kept])
        gradients.append(g.unbroadcast(g.Expand(dx, g.Shape(x)), x, None))
    return gradients


def _spelled_out(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Each operand's letters and the result's, with letters in place of any ellipsis."""
    operands, arrow, result = equation.partition("->")
    terms, spare = operands.split(","), "".join(letter for letter in string.ascii_lowercase if letter not in equation)
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        result = "..." + "".join(
            sorted(letter for letter in operands if letter.isalpha() and operands.count(letter) == 1)
        )
    letters = spare[: max(hidden)]
    spelled = [term.replace("...", letters[len(letters) - count :]) for term, count in zip(terms, hidden, strict=True)]
    return spelled, result.replace("...", letters)


RULES: dict[str, Rule] = {"MatMul": _matmul, "Gemm": _gemm, "Einsum": _einsum_gradients}
