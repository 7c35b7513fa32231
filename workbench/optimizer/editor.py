"""What a rule sees of the graph, and the one way in which a rule changes it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from workbench.models.builder import Builder
from workbench.optimizer.cost import multiply_adds
from workbench.optimizer.nodes import attributes, operands, with_nested
from workbench.optimizer.records import Declined, NodeLabel, Rewrite
from workbench.optimizer.shapes import Inference
from workbench.optimizer.sizes import Shape


@dataclass(frozen=True)
class Settings:
    families: frozenset[str]
    target: str = "onnx"
    device: str = "cpu"
    precision: str = "float32"
    keep: tuple[str, ...] = ()
    calibration: Sequence[dict[str, Any]] = field(default=(), repr=False)
    max_rewrites: int | None = None


class Decline(Exception):
    """Raised by a rule that matched, with the reason why it leaves these nodes alone."""

    def __init__(self, reason: str, *nodes: ir.Node) -> None:
        self.reason, self.nodes = reason, nodes


@dataclass(frozen=True)
class Rule:
    """`apply(node, edit)` looks back from `node`, and returns None or the values that take the place of its outputs.

    A rule with no `operators` sees every node. One with `whole_graph` gets the graph, and records its own step.
    """

    name: str
    family: str
    operators: tuple[str, ...]
    apply: Callable[[Any, "Editor"], Any]
    whole_graph: bool = False


def rule(family: str, *operators: str, whole_graph: bool = False) -> Callable[[Callable[[Any, "Editor"], Any]], Rule]:
    return lambda apply: Rule(apply.__name__.replace("_", " "), family, operators, apply, whole_graph)


class Editor(Builder):
    """Nodes that a rule builds stay pending until `commit` puts them in, or `discard` drops them."""

    def __init__(self, model: ir.Model, settings: Settings, kept: set[ir.Value], pinned: set[ir.Node]) -> None:
        super().__init__(model)
        self.settings, self.kept, self.pinned = settings, kept, pinned
        self.facts = Inference(model)
        self.rewrites: list[Rewrite] = []
        self.declined: dict[tuple[ir.Node, ...], Declined] = {}
        self.seen: dict[Any, Any] = {}  # for rules to remember things by, within one sweep
        self.memory: dict[Any, Any] = {}  # the same, for good
        self.pending: list[ir.Node] = []
        self._new_constants: list[ir.Value] = []

    def shape(self, value: ir.Value | None) -> Shape | None:
        return self.facts[value].shape

    def rank(self, value: ir.Value | None) -> int | None:
        return self.facts[value].rank

    def dtype(self, value: ir.Value | None) -> Any:
        return self.facts[value].dtype

    def producer(self, value: ir.Value | None, *operators: str) -> Any:
        """The node that makes `value`, if it is one of these standard operators and a rule may absorb it."""
        node = value.producer() if value is not None else None
        if node is None or node.op_type not in operators or node.domain or node in self.pinned:
            return None
        return node if node.graph is self.graph and node.outputs[0] is value else None

    def is_visible(self, value: ir.Value) -> bool:
        return value.is_graph_output() or value in self.kept

    def is_read(self, value: ir.Value) -> bool:
        return bool(value._uses) or self.is_visible(value)  # uses() would copy what may be thousands of readers

    def has_one_reader(self, value: Any) -> bool:
        return not self.is_visible(value) and len(value._uses) <= 4 and len(value.consumers()) == 1

    def sole_producer(self, value: ir.Value | None, *operators: str) -> Any:
        """As `producer`, for a node that nothing else reads."""
        node = self.producer(value, *operators)
        return node if node is not None and self.has_one_reader(value) else None

    def place(self, node: ir.Node) -> None:
        self.pending.append(node)
        self.facts.infer(node)

    def constant(self, content: Any, name: str | None = None) -> ir.Value:
        value = super().constant(content, name)
        self._new_constants.append(value)
        return value

    def repeat(self, node: ir.Node, *inputs: Any, **changes: Any) -> Any:
        """The same operator and settings on other inputs."""
        return self.op(node.op_type, *inputs, domain=node.domain, **(attributes(node) | changes))

    def discard(self) -> None:
        if not (self.pending or self._new_constants):
            return
        for node in self.pending:
            _disconnect(node)
        self._drop_weights(self._new_constants)
        self.pending, self._new_constants = [], []

    def commit(self, applied: Rule, node: ir.Node, results: Sequence[ir.Value | None]) -> list[ir.Node] | None:
        """Put `results` in place of the node's outputs. Returns the new nodes, or None if that changes nothing."""
        pairs = [(old, new) for old, new in zip(node.outputs, results, strict=False) if new and self.is_read(old)]
        if node.op_type == "Identity" and pairs and pairs[0][1] is node.inputs[0] and self._needs_copy(*pairs[0]):
            return None
        claimed: set[ir.Value] = set()
        for index, (old, new) in enumerate(pairs):
            if self._needs_copy(old, new) or (new in claimed and self.is_visible(old)):
                new = self.Identity(new) if new.const_value is None else self.Constant(value=new.const_value)
                pairs[index] = old, new
            claimed.add(new)
        added, self.pending = self.pending, []
        self.graph.insert_before(node, added)
        for new_node in added:
            self.model.opset_imports.setdefault(new_node.domain, 1)
        for old, new in pairs:
            self._substitute(old, new, is_fresh=new.producer() in added)
        removed, cost = self._remove_dead([node])
        self._remove_dead([new_node for new_node in added if not any(map(self.is_read, new_node.outputs))])
        added = [new_node for new_node in added if new_node.graph is not None]
        self.discard()
        saved = cost - sum(multiply_adds(new_node, self.facts) for new_node in added)
        self.record(applied, labels(reversed(removed)), labels(added), saved)
        return added

    def record(
        self, applied: Rule, before: tuple[NodeLabel, ...], after: tuple[NodeLabel, ...], saved: int = 0
    ) -> None:
        self.rewrites.append(Rewrite(applied.name, applied.family, before, after, saved))

    def _needs_copy(self, old: ir.Value, new: ir.Value) -> bool:
        """An output keeps its name, so `new` must be free to take that name."""
        if not self.is_visible(old):
            return False
        producer = new.producer()
        if producer is None or self.is_visible(new):
            return True
        return producer.graph is not self.graph and producer not in self.pending

    def _substitute(self, old: ir.Value, new: ir.Value, is_fresh: bool) -> None:
        if self.is_visible(old) or is_fresh:
            new.name, old.name = old.name, self.fresh_name("replaced")
            new.type, new.shape = old.type, old.shape
        if old in self.kept:
            self.kept.remove(old)
            self.kept.add(new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def _remove_dead(self, nodes: list[ir.Node]) -> tuple[list[ir.Node], int]:
        """Remove these nodes and all that only they read. Returns what went, and its multiply-adds."""
        removed, cost = [], 0
        while nodes:
            node = nodes.pop()
            if node.graph is None or node in self.pinned or any(map(self.is_read, node.outputs)):
                continue
            cost += multiply_adds(node, self.facts)
            inputs = [value for inner in with_nested(node) for value in operands(inner)]
            inner_nodes = set(with_nested(node))
            _disconnect(node)
            node.graph.remove(node)
            removed.append(node)
            self._drop_weights(inputs)
            nodes += [producer for value in inputs if (producer := value.producer()) and producer not in inner_nodes]
        return removed, cost

    def _drop_weights(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            if value.is_initializer() and not self.is_read(value) and not value.is_graph_input():
                assert value.graph is not None and value.name is not None
                del value.graph.initializers[value.name]
                value.const_value = None  # frees the memory, even if a record still points here
                self.facts.forget(value)


def _disconnect(node: ir.Node) -> None:
    for inner in with_nested(node):
        for index in range(len(inner.inputs)):
            inner.replace_input_with(index, None)


def labels(nodes: Iterable[ir.Node]) -> tuple[NodeLabel, ...]:
    return tuple(NodeLabel(node.name or "", node.op_type) for node in nodes)
