"""The order in which to run a graph whose file lists its nodes in any order."""

from collections.abc import Callable, Sequence


def depth_first[Node](
    outputs: Sequence[Node], parents: Callable[[Node], Sequence[Node]]
) -> tuple[list[Node], list[Node]]:
    """The nodes that the outputs need: each after its parents, and then in the order in which they were met."""
    ordered: dict[Node, None] = {}
    met: dict[Node, None] = {}
    pending = [(node, False) for node in reversed(outputs)]
    while pending:
        node, ready = pending.pop()
        if ready:
            ordered[node] = None
        elif node not in ordered:
            if node in met:
                raise ValueError("the graph has a cycle")
            met[node] = None
            pending += [(node, True), *((parent, False) for parent in reversed(parents(node)))]
    return list(ordered), list(met)
