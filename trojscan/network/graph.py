"""A network as tensor operations without side effects.

Nodes point only to their inputs. Without reference cycles, a model's weights are freed as soon as it is dropped.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` inside an operation's arguments or results."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([map_leaves(function, item) for item in value])
    if isinstance(value, dict):
        return {name: map_leaves(function, item) for name, item in value.items()}
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


@dataclass(eq=False, repr=False)
class Node:
    """One call. Constants are bare tensors among its arguments."""

    position: float  # nodes run in this order
    target: Any = None  # None for the graph's inputs
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    from_pixels: bool = False
    # The rest describes the result, if it is one tensor, on a batch of two groups of images.
    shape: tuple[int, ...] = (0,)
    dtype: torch.dtype | None = None
    images_first: bool = False

    @property
    def operation(self) -> Any:
        """The target without its overload."""
        return getattr(self.target, "overloadpacket", self.target)

    @property
    def inputs(self) -> list["Node"]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Node)]

    @property
    def pixel_inputs(self) -> list["Node"]:
        return [node for node in self.inputs if node.from_pixels]

    def become(self, target: Any, *args: Any, **kwargs: Any) -> None:
        self.target, self.args, self.kwargs = target, args, kwargs

    def __repr__(self) -> str:
        return f"{getattr(self.operation, '__name__', 'input').strip('_')}#{int(self.position)}"


def operation(value: Any) -> Any:
    """Of a node; None for any other argument."""
    return value.operation if isinstance(value, Node) else None


def ancestors(outputs: Iterable[Node], until: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The outputs and all that they need, in running order. The inputs of a node that meets `until` are left out."""
    waiting = list(outputs)
    found = set(waiting)
    while waiting:
        node = waiting.pop()
        new = set() if until(node) else set(node.inputs) - found
        found |= new
        waiting += new
    return sorted(found, key=lambda node: node.position)


def descendants(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The sources and those of `nodes`, given in running order, whose values follow from them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.pixel_inputs):
            found.add(node)
    return found


def users_of(nodes: Iterable[Node]) -> defaultdict[Node, list[Node]]:
    users = defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            users[source].append(node)
    return users


@dataclass
class Graph:
    images: Node
    groups: Node  # the number of images over the module's fixed batch size
    output: Node

    @property
    def nodes(self) -> list[Node]:
        return ancestors([self.output])

    def replace(self, replacements: Mapping[Node, Node]) -> None:
        def replaced(value: Any) -> Any:
            while isinstance(value, Node) and value in replacements:
                value = replacements[value]
            return value

        for node in self.nodes:
            node.args, node.kwargs = map_leaves(replaced, (node.args, node.kwargs))
        self.output = replaced(self.output)
