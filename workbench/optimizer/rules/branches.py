"""An If whose condition is known."""

import onnx_ir as ir

from workbench.optimizer.editor import Editor, rule
from workbench.optimizer.nodes import attribute, scalar


@rule("constants", "If")
def known_branch(node: ir.Node, edit: Editor) -> list[ir.Value] | None:
    """The branch's nodes and weights move out, under fresh names: sibling branches may share theirs."""
    condition = scalar(node.inputs[0])
    if condition is None:
        return None
    branch: ir.Graph = attribute(node, "then_branch" if condition else "else_branch")
    results = list(branch.outputs)
    branch.outputs.clear()
    for name in list(branch.initializers):
        weight = branch.initializers.pop(name)
        weight.name = edit.fresh_name(name)
        edit.graph.register_initializer(weight)
    for inner in list(branch):
        branch.remove(inner)
        inner.name = edit.fresh_name(inner.name or inner.op_type)
        for value in inner.outputs:
            value.name = value.name and edit.fresh_name(value.name)
        edit.place(inner)
    return results
