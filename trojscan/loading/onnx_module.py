"""An ONNX file as a torch module, so that it has gradients."""

from collections.abc import Callable, Mapping
from typing import Self

from torch import Tensor, nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading.graph_inputs import InputLayout
from trojscan.loading.onnx_graph import Graph
from trojscan.loading.onnx_outputs import class_outputs
from trojscan.loading.onnx_program import Program
from trojscan.loading.onnx_values import FLOATS, INT8, INT32, INT64, UINT8, Levels


class OnnxModule(nn.Module):
    """Returns every output that could be class scores. `external` holds the files that `external_files` names."""

    def __init__(self, content: bytes, external: Mapping[str, bytes] | None = None) -> None:
        super().__init__()
        graph = Graph(content, external or {})
        self._input, self._kind, self._layout = _image_input(graph)
        self._program = Program(graph, class_outputs(graph))
        self.input_shape = self._layout.shape
        # One image at a time, no image changes the scores of another.
        self.fixed_batch = self._layout.fixed_batch or (1 if self._program.mixes_images else None)
        self.pixel_max = None if self._kind in FLOATS else 255.0
        self.description = f"ONNX graph, opset {graph.version}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._program.move(fn)
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        arranged = self._layout.arrange(images)
        source: Tensor | Levels = arranged
        if self.pixel_max:
            levels = arranged.round().clamp(0, self.pixel_max)
            source = Levels(levels - 128 if self._kind == INT8 else levels, self._kind)
        outputs = self._program.run({self._input: source}, images.device)
        if "N" not in self._layout.axes:
            return tuple(output[None] if output.ndim == 1 else output for output in outputs)
        return tuple(outputs)


def _image_input(graph: Graph) -> tuple[str, int, InputLayout]:
    names = ", ".join(graph.inputs)[:200]
    for declared in graph.inputs.values():
        is_pixels = declared.elem_type in (*FLOATS, UINT8, INT8) or (
            declared.elem_type in (INT32, INT64) and len(declared.shape.dim) > 2
        )
        if not is_pixels and len(declared.shape.dim) in (1, 2):
            raise UnscannableError(Cause.OUT_OF_SCOPE, f"The graph takes tokens or text ({names}), not pixels.")
        if is_pixels and len(graph.inputs) == 1:
            sizes = [size.dim_value for size in declared.shape.dim] if declared.HasField("shape") else [0] * 4
            return next(iter(graph.inputs)), declared.elem_type, InputLayout(sizes)
    raise UnscannableError(
        Cause.UNSUPPORTED, f"The graph's inputs ({names}) are not one batch of pixels; export it with that alone."
    )
