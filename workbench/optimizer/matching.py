"""Which nodes of two graphs are the same, and how the others group into changes. Names help but are not needed."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from workbench.optimizer.nodes import constant_tensor, counted_nodes, hashable, subgraphs, tensor_key


@dataclass
class Change:
    before: list[ir.Node]
    after: list[ir.Node]

    @property
    def kind(self) -> str:
        return "fused" if self.before and self.after else "removed" if self.before else "added"


@functools.cache
def _defaults(op_type: str, domain: str) -> dict[str, Any]:
    if not onnx.defs.has(op_type, domain):
        return {}
    given = onnx.defs.get_schema(op_type, domain).attributes.items()
    return {
        name: hashable(ir.serde.deserialize_attribute(a.default_value).value)
        for name, a in given
        if a.default_value.name
    }


def _signature(node: ir.Node) -> Hashable:
    """The operator, its constants and its settings, less those that only spell out a default."""
    defaults = _defaults(node.op_type, node.domain)
    settings = []
    for name, given in sorted(node.attributes.items()) if not subgraphs(node) else ():
        value = hashable(given.value)
        neutral = {"strides": {1}, "dilations": {1}, "pads": {0}}.get(name)
        if name != "kernel_shape" or "Conv" not in node.op_type:
            settings += [] if value == defaults.get(name) or (neutral and set(value) == neutral) else [(name, value)]
    keys = [tensor_key(tensor) for tensor in map(constant_tensor, node.inputs) if tensor is not None]
    constants = [(*key[:2], zlib.crc32(key[2]) if isinstance(key[2], bytes) else key[2]) for key in keys]
    return node.domain, node.op_type, *settings, *constants


def match_nodes(before: ir.Model, after: ir.Model) -> dict[ir.Node, ir.Node]:
    """From each unchanged node of `before` to its twin."""
    sides = counted_nodes(before), counted_nodes(after)
    signatures = {node: _signature(node) for nodes in sides for node in nodes}
    twins: dict[ir.Node, ir.Node] = {}
    taken: set[ir.Node] = set()
    fresh: list[ir.Node] = []

    def pair(old: Iterable[Any], new: Iterable[Any], key: Callable[[ir.Node], Any] = lambda node: None) -> None:
        """In order, within each group that has as many free nodes on both sides."""
        groups: dict[Any, tuple[list[ir.Node], list[ir.Node]]] = defaultdict(lambda: ([], []))
        for side, nodes in enumerate((old, new)):
            for node in dict.fromkeys(nodes):
                if node in signatures and node not in taken:
                    groups[signatures[node], key(node)][side].append(node)
        for olds, news in groups.values():
            if len(olds) == len(news):
                twins.update(zip(olds, news, strict=True))
                taken.update(olds + news)
                fresh.extend(olds)

    pair(*sides, key=lambda node: node.outputs and node.outputs[0].name)
    pair(*sides)
    for old, new in zip(before.graph.outputs, after.graph.outputs, strict=False):
        pair([old.producer()], [new.producer()])
    for old, new in zip(before.graph.inputs, after.graph.inputs, strict=False):
        pair(old.consumers(), new.consumers())
    while fresh:
        node = fresh.pop()
        pair(node.predecessors(), twins[node].predecessors())
        pair(node.successors(), twins[node].successors())
    pair(*sides)
    return twins


def group_changes(before: ir.Model, after: ir.Model, twins: dict[ir.Node, ir.Node]) -> list[Change]:
    """A change is a node with the changed nodes that only it reads. Two that feed the same place are one fusion."""
    models, identities = (before, after), ({old: old for old in twins}, {new: old for old, new in twins.items()})
    names = [{value.name for node in counted_nodes(model) for value in node.outputs} for model in models]
    lasting = names[0] & names[1] - {""}
    changes: list[Change] = []
    by_place: dict[Any, Change] = {}
    for side, (model, identity) in enumerate(zip(models, identities, strict=True)):
        change_of: dict[ir.Node, Change] = {}
        nodes = [node for node in counted_nodes(model) if node not in identity]
        for node in reversed(nodes):
            places: list[Any] = [value.name for value in node.outputs if value.name in lasting]
            uses = [use for value in node.outputs for use in value.uses()]
            places += [(identity[reader], index) for reader, index in uses if reader in identity]
            readers = {id(change_of[r]): change_of[r] for r, _ in uses if r in change_of}
            if len(readers) == 1 and not places:
                change = next(iter(readers.values()))
            else:
                known = [by_place[place] for place in places if side and place in by_place]
                change = known[0] if known else Change([], [])
                changes += [] if known else [change]
            for place in places:
                by_place.setdefault(place, change)
            change_of[node] = change
        for node in nodes:
            (change_of[node].after if side else change_of[node].before).append(node)
    return changes[::-1]
