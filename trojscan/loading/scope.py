"""Refuses a model folder from its settings alone, before any weights are fetched."""

import re
from typing import Any

from trojscan.base.errors import Cause, UnscannableError
from trojscan.zoo.model_folders import Layout, Read, mlflow_flavours, settings_in

_TASKS = {
    "an object detector": r"ObjectDetection",
    "a segmentation model": r"Segmentation",
    "a speech or audio model": r"Audio|Speech|CTC|Whisper|Wav2Vec",
    "a text model": r"(?<!Image)(Classification)|LM|QuestionAnswering|MultipleChoice|Generation",
    "an embedding model, without a classifier": r"Model$|Backbone$|PreTraining$|MaskedImageModeling$",
}
_MLFLOW_LOADERS = tuple(f"mlflow.{name}" for name in ("pytorch", "onnx", "keras", "tensorflow", "transformers"))
_NO_NETWORKS = ("sklearn", "xgboost", "lightgbm", "catboost", "spacy", "sentence_transformers", "langchain", "openai")


def _out_of_scope(source: str, what: str) -> UnscannableError:
    return UnscannableError(Cause.OUT_OF_SCOPE, f"{source} describes {what}; only image classifiers are scanned.")


def _check_config(config: dict[str, Any]) -> None:
    if "architecture" in config and config.get("num_classes") == 0:
        raise _out_of_scope("config.json", "an embedding model, without a classifier")
    names = config.get("architectures")
    names = [name[:80] for name in names if isinstance(name, str)] if isinstance(names, list) else []
    if "model_type" not in config or any("ImageClassification" in name for name in names):
        return
    if names and "auto_map" not in config:
        task = next((task for task, pattern in _TASKS.items() if re.search(pattern, names[0])), "another kind of model")
        is_text = "vocab_size" in config and task.startswith("an embedding")
        raise _out_of_scope("config.json", f"{'a text model' if is_text else task} ({names[0]})")
    if "vocab_size" in config:
        raise _out_of_scope("config.json", "a text model")


def _check_mlflow(layout: Layout, flavours: dict[str, dict[str, Any]]) -> None:
    if other := next((name for name in _NO_NETWORKS if name in flavours), None):
        raise _out_of_scope("MLmodel", f"a model of {other}")
    if (task := flavours.get("transformers", {}).get("task", "image-classification")) != "image-classification":
        raise _out_of_scope("MLmodel", f"a model for {str(task)[:60]}")
    if flavours.get("python_function", {}).get("loader_module", _MLFLOW_LOADERS[0]) not in _MLFLOW_LOADERS:
        raise UnscannableError(
            Cause.UNSUPPORTED,
            "This MLflow model is served by its author's own Python code, which is never run; "
            "give the checkpoint among its artifacts as `uri`.",
        )
    if not (layout.checkpoints or layout.weights or layout.adapters):
        raise UnscannableError(
            Cause.UNSUPPORTED,
            f"The MLflow folder holds no PyTorch, ONNX, Keras or transformers weights (its flavours: "
            f"{', '.join(map(str, flavours))[:100] or 'none'}); save the model with its weights in one of these.",
        )


def check(layout: Layout, read: Read) -> None:
    if layout.mlmodel:
        _check_mlflow(layout, mlflow_flavours(read(layout.mlmodel)))
    if layout.config:
        check_config(read(layout.config), bool(layout.adapters))


def check_config(content: bytes, has_adapter: bool = False) -> None:
    config = settings_in(content)
    # An adapter may bring the classifier that its base lacks.
    _check_config(config | {"architectures": None} if has_adapter else config)
