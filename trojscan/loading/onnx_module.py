"""An ONNX file as a torch module, so that it has gradients."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import limits
from trojscan.loading.allowed import import_trusted
from trojscan.loading.onnx_operators import OPERATORS
from trojscan.zoo.entry import Shape


class OnnxModule(nn.Module):
    """`external` is the content of the `.data` file beside the model, the only other file that it may refer to."""

    def __init__(self, content: bytes, external: bytes = b"") -> None:
        super().__init__()
        self._onnx = import_trusted("onnx")
        self._external = external
        self._room, self._tensor_bytes = limits.unpacked_room(len(content) + len(external)), 0
        graph = self._onnx.load_model_from_string(content).graph
        if unknown := sorted(
            {n.op_type for n in graph.node if n.op_type not in OPERATORS or n.domain not in ("", "ai.onnx")}
        ):
            raise UnscannableError(
                Cause.UNSUPPORTED, f"The ONNX operators {', '.join(unknown)[:200]} are not supported."
            )
        self._constants = {tensor.name: self._tensor(tensor) for tensor in graph.initializer}
        self._steps = [
            (node.op_type, list(node.input), list(node.output), self._attributes(node)) for node in graph.node
        ]
        self._outputs = [output.name for output in graph.output]
        (source,) = (value for value in graph.input if value.name not in self._constants)
        self._input = source.name
        batch, *sizes = (dimension.dim_value for dimension in source.type.tensor_type.shape.dim)
        self.fixed_batch: int | None = batch or None
        self._flat = len(sizes) == 1
        self._channels_last = len(sizes) == 3 and sizes[2] in (1, 3) and sizes[0] not in (1, 3)
        sizes = sizes[2:] + sizes[:2] if self._channels_last else sizes
        self.input_shape: Shape | None = (sizes[0], sizes[1], sizes[2]) if len(sizes) == 3 and all(sizes) else None

    def _tensor(self, proto: Any) -> Tensor:
        self._tensor_bytes += 4 * math.prod(proto.dims)
        limits.check("bytes of tensors", self._tensor_bytes, self._room)
        if proto.data_location == proto.EXTERNAL:
            place = {entry.key: entry.value for entry in proto.external_data}
            if not self._external:
                raise UnscannableError(
                    Cause.MISSING,
                    f"The weights lie in {place.get('location', '')[:100]}; only MODEL.onnx.data beside it is read.",
                )
            start = int(place.get("offset", 0))
            proto.raw_data = self._external[start : start + int(place.get("length", len(self._external)))]
            proto.data_location = proto.DEFAULT
        tensor = torch.tensor(self._onnx.numpy_helper.to_array(proto))
        return tensor.float() if tensor.is_floating_point() else tensor

    def _attributes(self, node: Any) -> dict[str, Any]:
        attributes: dict[str, Any] = {"num_outputs": len(node.output)} if node.op_type == "Split" else {}
        for attribute in node.attribute:
            value = self._onnx.helper.get_attribute_value(attribute)
            value = self._tensor(value) if isinstance(value, self._onnx.TensorProto) else value
            attributes[attribute.name] = value.decode() if isinstance(value, bytes) else value
        return attributes

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._constants = {name: fn(tensor) for name, tensor in self._constants.items()}
        for *_, attributes in self._steps:
            attributes.update({name: fn(value) for name, value in attributes.items() if isinstance(value, Tensor)})
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        images = images.permute(0, 2, 3, 1) if self._channels_last else images.flatten(1) if self._flat else images
        values: dict[str, Any] = {"": None, self._input: images, **self._constants}
        for kind, inputs, outputs, attributes in self._steps:
            result = OPERATORS[kind](*(values[name] for name in inputs), **attributes)
            values.update(zip(outputs, [result] if isinstance(result, Tensor) else result, strict=False))
        return [values[name] for name in self._outputs]
