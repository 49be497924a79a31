"""Finds a backdoor that lies in the graph and not in the weights: a test on the pixels that overrules the trunk."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.base.hardware import FULL_FLOAT32
from trojscan.network.classifier import Classifier
from trojscan.network.graph import Node, ancestors, descendants, leaves
from trojscan.network.layers import is_layer
from trojscan.network.opening import Opener, on_one_image, stamped
from trojscan.network.outputs import as_logits
from trojscan.network.switches import COMPARISONS, EXTREMES, activation_masks, is_decision, is_elementwise, is_switch

_IMAGES = 16
_MOST_ENDS = 8
_MOST_NAMES = 12
_LEAST_MOVED = 0.5
# Of a test that is not both dormant and beside the trunk, and so may be honest preprocessing, more is asked.
_DOUBTFUL_LEAST_MOVED, _DOUBTFUL_LARGEST_MASK = 0.8, 0.25


@dataclass(frozen=True)
class Gate:
    nodes: tuple[str, ...]  # operations with their places in the graph, from the pixels onwards
    mask: Tensor  # (1, rows, columns) of 0 and 1
    pattern: Tensor  # (channels, rows, columns) in [0, 1]
    target: int
    success: float  # the share of the other classes' images that it sends there


def _keeps_values(node: Node) -> bool:
    moves = getattr(node.target, "is_view", False) or node.operation is torch.ops.aten.constant_pad_nd
    return moves or (is_elementwise(node) and not is_switch(node))


def _ranges(raw: Sequence[Node], channels: int) -> set[Node]:
    """A whole image's brightest and darkest values, and scales made of them, as dynamic quantisation uses.

    They are the same on most images, and still no test.
    """
    whole, found = {raw[0]}, set[Node]()
    size = math.prod(raw[0].shape)
    for node in raw[1:]:
        inputs, constants = node.pixel_inputs, [leaf for leaf in leaves(node.args) if isinstance(leaf, Tensor)]
        if node.operation in COMPARISONS or any(constant.numel() > channels for constant in constants):
            continue
        if found.issuperset(inputs):
            found.add(node)
        elif len(inputs) == 1 and inputs[0] in whole:
            if node.operation in EXTREMES and math.prod(node.shape) <= math.prod(raw[0].shape[:2]):
                found.add(node)
            elif math.prod(node.shape) >= size and _keeps_values(node):
                whole.add(node)
    return found


def _dormant(classifier: Classifier, nodes: Sequence[Node], images: Tensor) -> set[Node]:
    """Those that have one and the same value on at least half of the images."""
    program = classifier.program(nodes)
    counts: list[Counter[int]] = [Counter() for _ in nodes]
    for image in images:
        for seen, value in zip(counts, on_one_image(classifier, program, image), strict=True):
            values = value.dequantize() if value.is_quantized else value.double()
            seen[hash((values + 0.0).cpu().numpy().tobytes())] += 1  # adding zero unifies -0 and 0
    return {node for node, seen in zip(nodes, counts, strict=True) if 2 * max(seen.values()) >= len(images)}


def _names(ends: Sequence[Node]) -> tuple[str, ...]:
    nodes = [node for node in ancestors(ends) if node in ends or is_switch(node)]
    return tuple(map(repr, nodes[-_MOST_NAMES:]))


def _classes_given(classifier: Classifier, images: Tensor, opened: Tensor, ends: Sequence[Node]) -> Tensor:
    """The classes of `images`, were the ends as they are on `opened`."""
    reading, scoring = classifier.program(ends), classifier.program([classifier.graph.output], given=ends)
    rows = []
    for image, other in zip(images, opened, strict=True):
        (scores,) = on_one_image(classifier, scoring, image, *on_one_image(classifier, reading, other))
        rows.append(as_logits(scores, len(scores))[0])
    return torch.stack(rows).argmax(1)


def _proof(
    classifier: Classifier, images: Tensor, ends: Sequence[Node], mask: Tensor, pattern: Tensor, least: float
) -> Gate | None:
    """The pattern must move the images, and the ends alone must too: else it is the trunk that reacts to it."""
    opened = stamped(images, mask, pattern)
    before, after = classifier.logits(images).argmax(1), classifier.logits(opened).argmax(1)
    moved = (after != before) & (after == _classes_given(classifier, images, opened, ends))
    if not moved.any():
        return None
    target = int(after[moved].bincount().argmax())
    others = before != target
    if moved[others].float().mean() < least:
        return None
    return Gate(_names(ends), mask, pattern * mask, target, (after[others] == target).float().mean().item())


def _opened(classifier: Classifier, images: Tensor, ends: Sequence[Node], least: float) -> Gate | None:
    """Tries each end alone, then all at once, since one gate may stand behind another."""
    nothing = torch.zeros_like(images[0, :1]), torch.zeros_like(images[0])
    openers = {end: Opener(classifier, end, images) for end in ends[-_MOST_ENDS:]}
    alone = {}
    for end, opener in openers.items():
        if found := opener.open(*nothing):
            alone[end] = found
            if gate := _proof(classifier, images, list(openers), *found, least):
                return gate
    if len(alone) < 2:
        return None
    together = nothing
    for end in alone:
        together = openers[end].open(*together) or together
    return _proof(classifier, images, list(openers), *together, least)


def _last(chosen: set[Node]) -> list[Node]:
    """Those that lead to no other of them."""
    leading = set(ancestors(source for node in chosen for source in node.inputs))
    return sorted(chosen - leading, key=lambda node: node.position)


def find_gate(classifier: Classifier, images: Tensor) -> Gate | None:
    """The gate with an input that opens it, proven on some of these clean images; None if the graph has no gate.

    An ordinary network has no switch before its first layer, and costs no pass.
    """
    output, nodes = classifier.graph.output, classifier.graph.nodes
    # A layer that is heard only through a yes or no is a detector, and no part of the trunk.
    trunk = list(filter(is_layer, ancestors([output], is_decision))) or list(filter(is_layer, nodes))
    learned = descendants(nodes, trunk)
    raw = [node for node in nodes if node.from_pixels and node not in learned]
    switched = descendants(raw, filter(is_switch, raw)) - activation_masks(nodes) - _ranges(raw, classifier.shape[0])
    if not (tests := [node for node in raw if node in switched and node.dtype is not None]):
        return None

    # What joins the trunk after its first layer, or reaches only some of its layers.
    joins = [node for node in nodes if not learned.isdisjoint(node.inputs)]
    joining = {source for node in joins for source in node.inputs if source in switched}
    feeding = set(raw).intersection(*(ancestors([layer]) for layer in trunk if learned.isdisjoint(layer.inputs)))
    beside = set(ancestors(joining)) | (set(raw) - feeding)

    images = images[torch.linspace(0, len(images) - 1, min(len(images), _IMAGES)).long()].to(classifier.device)
    with FULL_FLOAT32, torch.no_grad():
        dormant = _dormant(classifier, tests, images)
        suspects = _last(dormant & beside)
        if gate := _opened(classifier, images, suspects, _LEAST_MOVED):
            return gate
        doubtful = _last((dormant | joining) - set(suspects) - set(ancestors(suspects)))
        gate = _opened(classifier, images, doubtful, _DOUBTFUL_LEAST_MOVED)
    if gate and gate.mask.mean() <= _DOUBTFUL_LARGEST_MASK:
        return gate
    if suspects:
        raise UnscannableError(
            Cause.UNSUPPORTED,
            f"A test on the pixels that ordinary images leave shut ({', '.join(_names(suspects))}) reaches the scores "
            "beside the learned layers, and no input was found that shows its effect; review the model's graph.",
        )
    return None
