"""Which values of an ONNX graph are class scores, where some of its outputs are decisions taken from them."""

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading.onnx_graph import Graph, Step
from trojscan.loading.onnx_values import FLOATS, INT8, UINT8

_DECISIONS = ("ArgMax", "TopK", "ai.onnx.ml.ZipMap")
_THRESHOLDS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SQUASHES = ("Softmax", "LogSoftmax", "Sigmoid")
_RELABELS = ("Cast", "Gather", "Add", "ai.onnx.ml.LabelEncoder", "ai.onnx.ml.ArrayFeatureExtractor")


def class_outputs(graph: Graph) -> list[str]:
    """A predicted label stands for the scores behind it, which need not be those that the graph also returns."""
    from_pixels = graph.from_pixels(graph.steps_for(list(graph.outputs)))

    def behind(name: str, passing: tuple[str, ...]) -> tuple[str, Step | None]:
        """The value and step reached by going back through these kinds of step, while there is one way back."""
        while (step := graph.producers.get(name)) and step.kind in passing:
            sources = from_pixels.intersection(step.inputs)
            if len(sources) != 1:
                break
            (name,) = sources
        return name, step

    returned: list[tuple[str, Step | None]] = []
    implied: list[str] = []
    for name, kind in graph.outputs.items():
        if name not in from_pixels:
            continue
        are_scores = kind in (*FLOATS, UINT8, INT8)
        _, step = behind(name, _RESHAPES + _RELABELS)
        sources = from_pixels.intersection(step.inputs) if step else set()
        if step and len(sources) == 1 and step.kind in (_DECISIONS if are_scores else _DECISIONS + _THRESHOLDS):
            implied += sources
        elif are_scores or not kind:
            returned.append((name, step))
        else:
            raise UnscannableError(
                Cause.UNSUPPORTED,
                f"The output {name[:100]!r} is not taken straight from class scores, so it could differ from them "
                "unseen; review the graph, or export the scores alone.",
            )

    def logits(name: str) -> str:
        return behind(name, _RESHAPES + _SQUASHES)[0]

    scores = {logits(name) for name in [*implied, *(name for name, _ in returned)]}
    # The greatest of scores that are scanned anyway is a confidence, not a one-class head.
    kept = [
        name for name, step in returned if not (step and step.kind == "ReduceMax" and logits(step.inputs[0]) in scores)
    ]
    distinct: dict[str, str] = {}
    for name in kept + implied:
        distinct.setdefault(logits(name), name)
    return list(distinct.values())
