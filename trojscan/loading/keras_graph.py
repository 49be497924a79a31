"""A Keras configuration as a graph of known layers. Nothing that it names is imported or called."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import limits
from trojscan.loading.graph_order import depth_first
from trojscan.loading.keras_layers import ACTIVATIONS, LAYERS, OPERATIONS, RANDOM_LAYERS, Kind, unsupported

_MODELS = ("Sequential", "Functional", "Model")
_ACTIVATED = ("Activation", "Dense", "Conv2D", "DepthwiseConv2D", "SeparableConv2D")
# Options that change what a layer computes, and are not followed.
_REFUSED_OPTIONS = ("rms_scaling", "renorm", "quantization_config")
_FLOATS = ("float16", "float32", "float64", "bfloat16", "mixed_float16", "mixed_bfloat16")


@dataclass(eq=False)
class Call:
    layer: "Layer"
    arguments: list[Any]


@dataclass(frozen=True)
class Result:
    """One output of a call."""

    call: Call
    index: int = 0


@dataclass(eq=False)
class Layer:
    """Or a model, which has layers of its own."""

    kind: str
    name: str
    config: dict[str, Any]
    function: Kind | None = None
    is_layer: bool = True  # Keras 3's arithmetic is not, and has no place among the weights
    calls: list[Call] = field(default_factory=list)  # each after its inputs
    layers: list["Layer"] = field(default_factory=list)  # in Keras's order
    source: Call | None = None
    outputs: list[Result] = field(default_factory=list)

    @property
    def trained_count(self) -> int:
        return self.function.trained(self.config) if self.function else 0

    @property
    def weight_count(self) -> int:
        return self.trained_count + (self.function.untrained(self.config) if self.function else 0)

    def weighted_layers(self) -> list["Layer"]:
        return [self] if self.weight_count else [leaf for layer in self.layers for leaf in layer.weighted_layers()]

    def run(self, weights: Mapping["Layer", list[Tensor]], *arguments: Any) -> list[Tensor]:
        if self.function:
            result = self.function.run(self.config, weights.get(self, []), *arguments)
            return [
                ACTIVATIONS[self.config.get("activation") or "linear"](result) if self.kind in _ACTIVATED else result
            ]
        (images,) = arguments
        values = {self.source: images if isinstance(images, list) else [images]}
        for call in self.calls:
            if call is not self.source:
                given = _mapped(call.arguments, lambda result: values[result.call][result.index])
                values[call] = call.layer.run(weights, *given)
        return [values[result.call][result.index] for result in self.outputs]


def _mapped(value: Any, function: Callable[[Result], Any]) -> Any:
    if isinstance(value, list):
        return [_mapped(item, function) for item in value]
    return function(value) if isinstance(value, Result) else value


def _parents(call: Call) -> list[Call]:
    found: list[Call] = []
    _mapped(call.arguments, lambda result: found.append(result.call))
    return found


class GraphReader:
    def __init__(self, keras_2: bool) -> None:
        self._keras_2 = keras_2
        self._count = 0
        self._shared: set[Any] = set()

    def layer(self, entry: dict[str, Any], depth: int = 0) -> Layer:
        self._count += 1
        limits.check("layers", self._count, limits.MAX_MODULES)
        limits.check("nesting", depth, limits.MAX_NESTING)
        kind, config, home = entry["class_name"], entry["config"], entry.get("module", "keras") or ""
        config = {"layers": config} if isinstance(config, list) else config  # a Sequential, before Keras 2.2
        layer = Layer(kind, entry.get("name") or config.get("name") or kind, config)
        if kind == "Lambda":
            raise UnscannableError(
                Cause.UNSUPPORTED,
                f"The Lambda layer {layer.name[:100]} holds Python code, which was not run; if you trust it, export "
                "the model to ONNX.",
            )
        if home.partition(".")[0] not in ("keras", "tf_keras") or entry.get("registered_name") not in (None, kind):
            raise unsupported(f"its author's own class {entry.get('registered_name') or kind}")
        if (shared := entry.get("shared_object_id")) is not None:
            if shared in self._shared:
                raise unsupported(f"the layer {layer.name} in two places")
            self._shared.add(shared)
        if kind in _MODELS and "layers" in config:
            (self._chain if kind == "Sequential" else self._network)(layer, depth + 1)
            return layer
        # An .h5 file does not say which of the two classes named Add it means. The layer takes one list.
        nodes = entry.get("inbound_nodes") or ()
        layer.is_layer = not any(isinstance(node, dict) and len(node["args"]) == 2 for node in nodes)
        operation = config.get("function") if kind == "TFOpLambda" else None if layer.is_layer else kind
        layer.function = OPERATIONS.get(operation) if operation else LAYERS.get(kind)
        if not layer.function:
            raise unsupported(f"the layer {operation or kind}")
        self._check_options(layer)
        return layer

    def _check_options(self, layer: Layer) -> None:
        config = layer.config
        if refused := [option for option in _REFUSED_OPTIONS if config.get(option)]:
            raise unsupported(f"{layer.kind} with {refused[0]}")
        dtype = config.get("dtype") or "float32"
        dtype = dtype["config"].get("name") if isinstance(dtype, dict) else dtype
        if dtype not in _FLOATS and (layer.kind, dtype) != ("InputLayer", "uint8"):
            raise unsupported(f"the type {dtype} in {layer.name}")
        activation = config.get("activation") or "linear"
        if not isinstance(activation, str) or activation not in ACTIVATIONS:
            raise unsupported(
                f"the activation {activation.get('config') if isinstance(activation, dict) else activation}"
            )
        if activation == "hard_sigmoid" and self._keras_2:
            config["activation"] = "keras_2_hard_sigmoid"

    def _chain(self, model: Layer, depth: int) -> None:
        model.layers = [self.layer(entry, depth) for entry in model.config["layers"]]
        first = model.layers[0]
        model.source = Call(first.source.layer if first.source else first, [])
        model.calls = [model.source]
        for layer in model.layers:
            model.calls.append(Call(layer, [Result(model.calls[-1])]))
        model.outputs = [Result(model.calls[-1], index) for index in range(max(1, len(model.layers[-1].outputs)))]

    def _network(self, model: Layer, depth: int) -> None:
        calls: dict[str, list[Call]] = {}
        nodes: list[tuple[Call, Any]] = []
        for entry in model.config["layers"]:
            layer, inbound = self.layer(entry, depth), entry["inbound_nodes"]
            if entry["name"] in calls or (layer.layers and len(inbound) > 1):
                raise unsupported(f"the name or the nested model {layer.name} twice")
            calls[entry["name"]] = [Call(layer, []) for _ in inbound or [None]]
            nodes += zip(calls[entry["name"]], inbound, strict=False)

        def result(name: str, node: int, index: int) -> Result:
            """Some releases count a nested model's calls from 1."""
            return Result(calls[name][0 if calls[name][0].layer.layers else node], index)

        for call, node in nodes:
            call.arguments = _arguments(call.layer, node, result)
        inputs = [result(*place) for place in _places(model.config["input_layers"])]
        if len(inputs) != 1:
            raise UnscannableError(Cause.UNSUPPORTED, f"The model takes {len(inputs)} inputs, not one batch of images.")
        model.source = inputs[0].call
        model.outputs = [result(*place) for place in _places(model.config["output_layers"])]
        model.calls, model.layers = _ordered([output.call for output in model.outputs])


def _places(value: Any) -> Iterator[list[Any]]:
    if isinstance(value, list) and value and isinstance(value[0], str):
        yield value
    else:
        for item in [value[key] for key in sorted(value)] if isinstance(value, dict) else list(value or ()):
            if isinstance(item, str):
                raise ValueError("a model's inputs or outputs are not layers")
            yield from _places(item)


def _arguments(layer: Layer, node: Any, result: Callable[..., Result]) -> list[Any]:
    def resolved(value: Any) -> Any:
        match value:
            case {"class_name": "__keras_tensor__", "config": {"keras_history": place}}:
                return result(*place)
            case ["_CONSTANT_VALUE", _, constant, *_]:
                return constant
            case [str(), int(), int(), *_]:
                return result(*value[:3])
            case list():
                return [resolved(item) for item in value]
        return value

    if isinstance(node, dict):
        arguments, options = resolved(node["args"]), dict(node["kwargs"])
    else:
        places = list(_places(node))
        arguments = [resolved(places[0] if len(places) == 1 else places)]
        options = dict(places[0][3]) if len(places[0]) > 3 else {}
    if layer.kind == "TFOpLambda" and "y" in options:
        arguments.append(resolved(options.pop("y")))
    acts_in_training = layer.layers or layer.kind in (*RANDOM_LAYERS, "BatchNormalization")
    if options.pop("training", None) and acts_in_training:
        raise unsupported(f"the layer {layer.name} in training mode")
    if given := [name for name, value in options.items() if name != "name" and value not in (None, [None], [None] * 2)]:
        raise unsupported(f"the argument {given[0]} of {layer.name}")
    return arguments


def _ordered(outputs: list[Call]) -> tuple[list[Call], list[Layer]]:
    """The calls in an order to run them, and their layers as Keras lists them: furthest from the outputs first."""
    calls, met = depth_first(outputs, _parents)
    depths: dict[Call | Layer, int] = {}
    for call in reversed(calls):
        depth = depths[call.layer] = max(depths.get(call, 0), depths.get(call.layer, 0))
        for parent in _parents(call):
            depths[parent] = max(depth + 1, depths.get(parent, 0))
    return calls, sorted(dict.fromkeys(call.layer for call in met), key=lambda layer: -depths[layer])
