"""An ONNX model as one flat table of steps: functions are inlined, and both branches of an If are laid out."""

import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import limits
from trojscan.loading.allowed import import_trusted
from trojscan.loading.graph_order import depth_first
from trojscan.loading.onnx_files import name_in_folder
from trojscan.loading.onnx_values import FLOAT, INT64, Levels, from_array, unsupported

MAX_NODES = 100_000
OPSETS = range(7, 30)
_STANDARD = ("", "ai.onnx")
Guards = tuple[tuple[str, bool], ...]
Names = Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Step:
    kind: str
    inputs: list[str]  # "" for one that is left out
    outputs: list[str]
    attributes: dict[str, Any]  # as protobuf messages
    guards: Guards  # the conditions of the Ifs around it, and the side that it is on

    @property
    def needs(self) -> list[str]:
        return [name for name in self.inputs if name] + [condition for condition, _ in self.guards]


class Graph:
    """Every value has one name and one source: `inputs`, `initializers` or `producers`."""

    def __init__(self, content: bytes, external: Mapping[str, bytes]) -> None:
        self._onnx = import_trusted("onnx")
        self._external = external
        self.room = limits.unpacked_room(len(content) + sum(map(len, external.values())))
        self._tensor_bytes = self._nodes = self._scopes = 0
        model = self._onnx.load_model_from_string(content)
        if not model.graph.output:
            raise ValueError("the graph has no output")
        self._functions = _unique(((item.domain, item.name, item.overload), item) for item in model.functions)
        self.version = _opset(model)
        self.initializers: dict[str, Any] = {}
        self.producers: dict[str, Step] = {}
        # An input with an initializer is a weight, which old exporters list as both.
        weights = {tensor.name for tensor in model.graph.initializer}
        self.inputs = {value.name: value.type.tensor_type for value in model.graph.input if value.name not in weights}
        self.outputs = {value.name: value.type.tensor_type.elem_type for value in model.graph.output}
        self._add(model.graph, {name: name for name in self.inputs}, {}, (), 0)

    def _add(self, body: Any, outer: Names, arguments: Mapping[str, Any], guards: Guards, depth: int) -> list[str]:
        """Lays out a graph or a function, and returns the names of its outputs."""
        limits.check("nesting", depth, limits.MAX_NESTING)
        if getattr(body, "sparse_initializer", None):
            raise unsupported("sparse weights")
        self._scopes += 1
        weights = getattr(body, "initializer", ())
        own = [tensor.name for tensor in weights] + [name for node in body.node for name in node.output if name]
        self._nodes += 1 + max(len(own), len(body.node))
        limits.check("nodes", self._nodes, MAX_NODES)
        # Real names may hold any character but this one.
        if any("\0" in name for name in own) or (not depth and not outer.keys().isdisjoint(own)):
            raise ValueError("a value's name is not its own")
        local = _unique((name, f"{name}\0{self._scopes}" if depth else name) for name in own)
        names = ChainMap(local, {"": ""}, outer)  # type: ignore[arg-type]
        self.initializers.update({names[tensor.name]: tensor for tensor in weights})
        for node in body.node:
            if missing := [name for name in node.input if name not in names]:
                raise ValueError(f"nothing in the graph gives {missing[0]}")
            self._add_node(node, names, arguments, guards, depth)
        return [names[getattr(output, "name", output)] for output in body.output]

    def _add_node(self, node: Any, names: Names, arguments: Mapping[str, Any], guards: Guards, depth: int) -> None:
        inputs, outputs = [names[name] for name in node.input], [names[name] for name in node.output]
        attributes = _unique(
            (item.name, arguments[item.ref_attr_name] if item.ref_attr_name else item)
            for item in node.attribute
            if not item.ref_attr_name or item.ref_attr_name in arguments
        )
        kind = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            if node.domain in (*_STANDARD, "com.microsoft"):
                raise unsupported(f"its own definition of the operator {kind}")
            given = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
            defaults = {item.name: item for item in function.attribute_proto}
            results = self._add(function, given, defaults | attributes, guards, depth + 1)
            steps = [
                Step("Identity", [result], [name], {}, guards) for result, name in zip(results, outputs, strict=False)
            ]
        elif kind == "If":
            sides = [
                self._add(attributes[branch].g, names, arguments, (*guards, (inputs[0], side)), depth + 1)
                for branch, side in (("then_branch", True), ("else_branch", False))
            ]
            steps = [
                Step("If", [inputs[0], *results], [name], {}, guards)
                for name, *results in zip(outputs, *sides, strict=True)
            ]
        else:
            steps = [Step(kind, inputs, outputs, attributes, guards)]
        self.producers.update({name: step for step in steps for name in step.outputs if name})

    def tensor(self, proto: Any) -> Tensor | Levels:
        if min(proto.dims, default=0) < 0:
            raise ValueError("a tensor has a negative size")
        self._tensor_bytes += 4 * math.prod(proto.dims)
        limits.check("bytes of tensors", self._tensor_bytes, self.room)
        if proto.data_location == proto.EXTERNAL:
            proto = self._onnx.TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=self._stored(proto))
        return from_array(self._onnx.numpy_helper.to_array(proto), proto.data_type)

    def _stored(self, proto: Any) -> bytes:
        place = _unique((entry.key, entry.value) for entry in proto.external_data)
        name = name_in_folder(place.get("location", ""))
        if name not in self._external:
            raise UnscannableError(Cause.MISSING, f"The graph's weights lie in {name[:200]}; put that file beside it.")
        width = self._onnx.helper.tensor_dtype_to_np_dtype(proto.data_type).itemsize
        start, length = int(place.get("offset", 0)), int(place.get("length", 0)) or width * math.prod(proto.dims)
        if start < 0 or not 0 <= length <= width * math.prod(proto.dims):
            raise ValueError(f"a tensor's place in {name} does not fit its size")
        return self._external[name][start : start + length]

    def attribute(self, proto: Any) -> Any:
        value = self._onnx.helper.get_attribute_value(proto)
        if isinstance(value, self._onnx.TensorProto):
            return self.tensor(value)
        return value.decode() if isinstance(value, bytes) else value

    def constant(self, step: Step) -> Tensor | Levels:
        ((name, proto),) = step.attributes.items()
        if name == "value":
            return self.tensor(proto.t)
        if not name.startswith(("value_int", "value_float")):
            raise unsupported(f"a Constant with a {name}")
        return from_array(np.array(self.attribute(proto)), INT64 if "int" in name else FLOAT)

    def steps_for(self, outputs: list[str]) -> list[Step]:
        """Those that the outputs need, each after its inputs, whatever their order in the file."""

        def producers(names: list[str]) -> list[Step]:
            return [self.producers[name] for name in names if name in self.producers]

        return depth_first(producers(outputs), lambda step: producers(step.needs))[0]

    def from_pixels(self, steps: list[Step]) -> set[str]:
        """The values that follow from the values of the inputs, and not only from their shapes."""
        found = set(self.inputs)
        for step in steps:
            operands = step.inputs[:1] if step.kind == "CastLike" else step.inputs
            if step.kind not in ("Shape", "Size") and not found.isdisjoint(operands):
                found.update(name for name in step.outputs if name)
        return found


def _unique(pairs: Any) -> dict[Any, Any]:
    """Runtimes differ in which of two definitions they take."""
    found: dict[Any, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the graph defines {key} twice")
        found[key] = value
    return found


def _opset(model: Any) -> int:
    versions = {entry.version for entry in model.opset_import if entry.domain in _STANDARD}
    if len(versions) != 1:
        raise ValueError("the graph does not state one opset")
    (version,) = versions
    if version not in OPSETS:
        raise UnscannableError(
            Cause.UNSUPPORTED,
            f"The ONNX graph has opset {version}; export it with one from {OPSETS[0]} to {OPSETS[-1]}.",
        )
    return version
