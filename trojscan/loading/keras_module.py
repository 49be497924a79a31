"""A Keras .h5 or .keras file as a torch module. Keras itself is not used: loading with it can run the file's code."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn

from trojscan.loading.graph_inputs import InputLayout
from trojscan.loading.graph_limits import BoundedAllocation
from trojscan.loading.keras_files import KerasFile
from trojscan.loading.keras_graph import GraphReader, Layer
from trojscan.loading.keras_layers import RANDOM_LAYERS, unsupported


class KerasModule(nn.Module):
    """Returns each of the model's outputs."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        file = KerasFile(content)
        self._model = GraphReader(keras_2=file.release.startswith("2.")).layer(file.config)
        if not self._model.source:
            raise unsupported("a lone layer in place of a model")
        self._weights = file.weights(self._model)
        first = self._model.source.layer.config
        declared = first.get("batch_shape") or first.get("batch_input_shape") or [None, None, None, 3]
        self._layout = InputLayout([None, *declared[1:]])  # Keras's layers take any number of images
        self.input_shape, self.fixed_batch = self._layout.shape, self._layout.fixed_batch
        self._takes_bytes = first.get("dtype") == "uint8"
        self.pixel_max = 255.0 if self._takes_bytes or _rescales_bytes(self._model) else None
        self.description = f"Keras {self._model.kind} {self._model.name[:100]}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._weights = {layer: [fn(weight) for weight in weights] for layer, weights in self._weights.items()}
        return self

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        images = images.round().clamp(0, 255) if self._takes_bytes else images
        with BoundedAllocation():
            return tuple(self._model.run(self._weights, self._layout.arrange(images)))


def _leaves(model: Layer) -> list[Layer]:
    return [leaf for layer in model.layers for leaf in _leaves(layer)] if model.layers else [model]


def _rescales_bytes(model: Layer) -> bool:
    """Whether it begins by dividing by 255 or 127.5, as those of keras.applications do."""
    passing = (*RANDOM_LAYERS, "InputLayer", "Resizing")
    first = next((layer for layer in _leaves(model) if layer.kind not in passing), model)
    scale = first.config.get("scale")
    return first.kind == "Rescaling" and isinstance(scale, float) and 0 < scale < 1 / 127
