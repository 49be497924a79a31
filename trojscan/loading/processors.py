"""What a transformers image processor does to an image, found by running it: their settings mean different things."""

import re
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trojscan.base.errors import Cause, UnscannableError, describe
from trojscan.loading import hub, limits
from trojscan.loading.allowed import image_families
from trojscan.zoo.columns import MAX_SIDE
from trojscan.zoo.entry import Preprocessing, Size

_WIDE, _TALL = (97, 131), (131, 97)  # rows and columns that no processor is set to
_CALLING_CONVENTIONS = ("device", "return_tensors", "data_format", "input_data_format")


def _make(settings: dict[str, Any], config: dict[str, Any]) -> Any:
    """Only processors of image classifiers, since some others fetch files as they are made."""
    auto = hub.quiet_transformers().models.auto.image_processing_auto
    kinds = {kind: auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(kind, {}).get("torchvision") for kind in image_families()}
    stated = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    name = re.sub(r"(FeatureExtractor|ImageProcessor(Fast|Pil)?)$", "ImageProcessor", stated) if stated else None
    name = name or kinds.get(config.get("model_type", ""))
    if not name or name not in kinds.values() or "auto_map" in settings:
        raise ValueError(f"{stated or 'it'} is not the processor of a transformers image classifier")
    sides = [side for key, value in settings.items() if "size" in key for side in tree_leaves(value)]
    largest = max((side for side in sides if isinstance(side, int | float)), default=224)
    limits.check("a processor's size", largest / abs(settings.get("crop_pct") or 1), 2 * MAX_SIDE)
    kept = {key: value for key, value in hub.without_fetching(settings).items() if key not in _CALLING_CONVENTIONS}
    return auto.get_image_processor_class_from_name(name).from_dict(kept)


def _run(processor: Any, colour: Any, size: tuple[int, int] = _WIDE) -> Tensor:
    image = Image.fromarray(np.full((*size, len(colour)), colour, np.uint8).squeeze())
    return torch.as_tensor(processor(image, return_tensors="pt")["pixel_values"][0]).double()


def _colours(processor: Any, channels: int) -> Preprocessing:
    def centre(colour: Any) -> Tensor:
        pixels = _run(processor, colour)
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2]

    black = centre([0] * channels)
    response = torch.stack([centre(colour) - black for colour in 255 * np.eye(channels)], 1)
    is_flipped = channels == 3 and bool(response[0, 2] != 0)
    gains = (response.flip(1) if is_flipped else response).diagonal()
    if not torch.allclose(centre([51] * channels), black + gains / 5, rtol=1e-3, atol=1e-4) or not gains.all():
        raise ValueError("it does more than scale and shift each channel")
    scale = 1.0 if processor.do_rescale else 255.0
    mean, std = (tuple(float(f"{round(v, 9) + 0:.6g}") for v in (scale * t / gains).tolist()) for t in (-black, 1))
    normalises = set(mean) != {0} or set(std) != {1}
    return Preprocessing(
        channel_order="bgr" if is_flipped else None,
        pixel_range=None if processor.do_rescale else scale,
        mean=mean if normalises else None,
        std=std if normalises else None,
    )


def _framing(processor: Any, channels: int) -> Preprocessing:
    def sizes() -> list[tuple[int, int]]:
        shapes = [_run(processor, [0] * channels, size).shape for size in (_WIDE, _TALL)]
        return [(rows, columns) for _, rows, columns in shapes]

    final = sizes()
    processor.center_crop = lambda image, *_, **__: image  # some crop as part of their resizing
    wide, tall = sizes()
    resize: Size | None = None if (wide, tall) == (_WIDE, _TALL) else wide if wide == tall else min(wide)
    if final[0] != final[1] and not resize:
        return Preprocessing()
    # A processor that keeps each image's proportions is followed by its central square.
    rows, columns = final[0] if final[0] == final[1] else (min(wide), min(wide))
    crop: Size | None = rows if rows == columns else (rows, columns)
    if resize == (rows, columns):
        resize = crop = None
    resample = Image.Resampling(processor.resample if processor.resample is not None else 2).name.lower()
    return Preprocessing(
        resize=resize,
        crop=crop,
        resample=None if resample == "bilinear" else resample,
        input_shape=(channels, rows, columns),
    )


def processor_steps(settings: dict[str, Any] | None, config: dict[str, Any]) -> Preprocessing:
    """`settings` are those of the processor, if the folder has one, and `config` those of the model."""
    channels = 1 if config.get("num_channels") == 1 else 3
    size = config.get("image_size") or config.get("vision_config", {}).get("image_size") or 224
    rows, columns = size if isinstance(size, list) else (size, size)
    steps = Preprocessing(input_shape=(channels, rows, columns))
    if settings is None:
        return steps
    try:
        processor = _make(settings, config)
        return _colours(processor, channels).over(_framing(processor, channels)).over(steps)
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise UnscannableError(
            Cause.UNSUPPORTED,
            f"The image processor cannot be followed ({describe(error)}); remove its settings file, and state the "
            "preprocessing in the manifest.",
        ) from None
