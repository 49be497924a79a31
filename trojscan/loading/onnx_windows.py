"""The ONNX operators that slide a window over an image, pad it or resample it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.loading.onnx_values import unsupported

Sizes = Sequence[int]
TENSORFLOW_SAME = "SAME"  # as SAME_UPPER, and never negative


def _pad_ends(x: Tensor, before: Sizes, after: Sizes, fill: float = 0) -> Tensor:
    """Pads the last axes."""
    amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    return functional.pad(x, amounts, value=fill) if any(amounts) else x


class _Window(NamedTuple):
    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    spans: Sizes
    before: Sizes
    after: Sizes
    overhang: Sizes  # how far `ceil_mode` lets the last window reach past the padding

    @property
    def suits_torch_pooling(self) -> bool:
        small = all(2 * pad <= size for pad, size in zip(self.before, self.kernel, strict=True))
        return small and self.before == self.after and not any(self.overhang)

    def padded(self, x: Tensor, fill: float) -> Tensor:
        return _pad_ends(x, self.before, [sum(pair) for pair in zip(self.after, self.overhang, strict=True)], fill)


def _window(
    x: Tensor,
    kernel_shape: Sizes,
    *,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> _Window:
    sizes, rank = x.shape[2:], x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel_shape, dilations, strict=True)]
    if auto_pad.startswith("SAME"):
        totals = [
            (size - 1) // step * step + span - size for size, step, span in zip(sizes, strides, spans, strict=True)
        ]
        if min(totals) < -1 and auto_pad != TENSORFLOW_SAME:
            raise unsupported("automatic padding with strides far longer than the window, on which runtimes disagree")
        totals = [max(0, total) for total in totals]
        before = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
        after = [total - first for total, first in zip(totals, before, strict=True)]
    else:
        pads = list(pads) if pads and auto_pad != "VALID" else [0] * 2 * rank
        before, after = pads[:rank], pads[rank:]
    overhang = []
    for size, step, span, first, last in zip(sizes, strides, spans, before, after, strict=True):
        travel = size + first + last - span
        extra = -travel % step
        overhang.append(extra if ceil_mode and travel + extra < size + first else 0)
    return _Window(kernel_shape, strides, dilations, spans, before, after, overhang)


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, kernel_shape: Sizes = (), **placing: Any
) -> Tensor:
    window = _window(x, weight.shape[2:], **placing)
    none = [0] * len(window.kernel)
    x, padding = (x, window.before) if window.before == window.after else (window.padded(x, 0), none)
    return torch.convolution(x, weight, bias, window.strides, padding, window.dilations, False, none, group)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    output_padding: Sizes = (),
    auto_pad: str = "NOTSET",
) -> Tensor:
    if auto_pad.startswith("SAME"):
        raise unsupported("ConvTranspose with automatic padding")
    rank = x.ndim - 2
    none, ones = [0] * rank, [1] * rank
    full = torch.convolution(
        x, weight, bias, strides or ones, none, dilations or ones, True, output_padding or none, group
    )
    cuts = [-amount for amount in pads]
    return _pad_ends(full, cuts[:rank], cuts[rank:])


def max_pool(x: Tensor, *, storage_order: int = 0, **placing: Any) -> Tensor:
    window = _window(x, **placing)
    x, padding = (x, window.before) if window.suits_torch_pooling else (window.padded(x, -math.inf), 0)
    return getattr(functional, f"max_pool{x.ndim - 2}d")(x, window.kernel, window.strides, padding, window.dilations)


def _window_means(padded: Tensor, window: _Window) -> Tensor:
    for axis, (span, step, gap) in enumerate(zip(window.spans, window.strides, window.dilations, strict=True), 2):
        padded = padded.unfold(axis, span, step)[..., ::gap].mean(-1)
    return padded


def average_pool(x: Tensor, *, count_include_pad: int = 0, **placing: Any) -> Tensor:
    window = _window(x, **placing)
    if window.suits_torch_pooling and max(window.dilations) == 1:
        pool = getattr(functional, f"avg_pool{x.ndim - 2}d")
        return pool(x, window.kernel, window.strides, window.before, count_include_pad=bool(count_include_pad))
    if count_include_pad and any(window.overhang) and max(window.dilations) > 1:
        raise unsupported("a dilated AveragePool past its padding, on which runtimes disagree")
    counted = _pad_ends(torch.ones(1, 1, *x.shape[2:], device=x.device), window.before, window.after, count_include_pad)
    counted = _pad_ends(counted, [0] * len(window.kernel), window.overhang)
    return _window_means(window.padded(x, 0), window) / _window_means(counted, window)


def lp_pool(x: Tensor, *, p: int = 2, **placing: Any) -> Tensor:
    window = _window(x, **placing)
    return (_window_means(window.padded(x.abs() ** p, 0), window) * math.prod(window.kernel)) ** (1 / p)


def local_response(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    """Where `size` is even, torch's window leans the other way."""
    squares = _pad_ends(x.square().movedim(1, -1), [(size - 1) // 2], [size // 2])
    return x / (bias + alpha * squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)) ** beta


def pad(x: Tensor, pads: Sizes, value: Any = None, axes: Sizes | None = None, *, mode: str = "constant") -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for index, axis in enumerate(range(x.ndim) if axes is None else axes):
        before[axis], after[axis] = pads[index], pads[index + len(pads) // 2]
    cuts = [min(0, amount) for amount in before], [min(0, amount) for amount in after]
    if mode == "constant":
        fill = (value[0] if isinstance(value, list) and value else value) or 0
        added = [max(0, amount) for amount in before], [max(0, amount) for amount in after]
        return _pad_ends(_pad_ends(x, *added, fill), *cuts)
    x = _pad_ends(x, *cuts)
    for axis, (first, last, size) in enumerate(zip(before, after, x.shape, strict=True)):
        if first > 0 or last > 0:
            places = torch.arange(-max(0, first), size + max(0, last), device=x.device)
            sources = {
                "edge": places.clamp(0, size - 1),
                "wrap": places % size,
                "reflect": size - 1 - (places % max(1, 2 * size - 2) - (size - 1)).abs(),
            }
            x = x.index_select(axis, sources[mode])
    return x


def _source_positions(places: Tensor, size: int, scale: float, transform: str) -> Tensor:
    count = len(places)
    match transform:
        case "asymmetric":
            return places / scale
        case "align_corners":
            return places * (size - 1) / max(1, count - 1)
        case "pytorch_half_pixel" if count == 1:
            return places
        case "half_pixel" | "pytorch_half_pixel":
            return (places + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return (size - count / scale) / 2 + (places + 0.5) / scale - 0.5
        case "tf_half_pixel_for_nn":
            return (places + 0.5) / scale
    raise unsupported(f"Resize with the coordinates {transform}")


_NEAREST: dict[str, Any] = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda positions: (positions - 0.5).ceil(),
    "round_prefer_ceil": lambda positions: (positions + 0.5).floor(),
}


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance <= 1, near, far * (distance < 2))


def resize(
    x: Tensor,
    roi: Any = None,
    scales: Sequence[float] | None = None,
    sizes: Sizes | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
    axes: Sizes = (),
    keep_aspect_ratio_policy: str = "stretch",
    extrapolation_value: float = 0.0,
) -> Tensor:
    """Gathers and weighs neighbours. A product with a matrix would be taken for a learned layer."""
    if coordinate_transformation_mode == "tf_crop_and_resize" or (mode != "nearest" and not x.is_floating_point()):
        raise unsupported("a Resize that crops, or that interpolates integers")
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    old = [x.shape[axis] for axis in axes]
    if sizes:
        scales = [new / size for new, size in zip(sizes, old, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scales = [min(scales) if keep_aspect_ratio_policy == "not_larger" else max(scales)] * len(axes)
            sizes = [int(scales[0] * size + 0.5) for size in old]
    else:
        sizes = (torch.tensor(scales) * torch.tensor(old)).long().tolist()  # in float32, as runtimes compute it
    for axis, size, count, scale in zip(axes, old, sizes, scales or (), strict=True):
        if scale == 1:
            continue
        places = torch.arange(count, dtype=torch.float32, device=x.device)
        positions = _source_positions(places, size, scale, coordinate_transformation_mode)
        if mode == "nearest":
            x = x.index_select(axis, _NEAREST[nearest_mode](positions).long().clamp(0, size - 1))
            continue
        stretch = min(scale, 1.0) if antialias else 1.0
        reach = math.ceil({"linear": 1, "cubic": 2}[mode] / stretch)
        taps = positions.floor()[:, None] + torch.arange(1 - reach, reach + 1, device=x.device)
        distance = (taps - positions[:, None]).abs() * stretch
        weights = (1 - distance).clamp_min(0) if mode == "linear" else _cubic(distance, cubic_coeff_a)
        if exclude_outside:
            weights = weights * ((taps >= 0) & (taps < size))
        weights = (weights / weights.sum(1, keepdim=True)).view(*taps.shape, *[1] * (x.ndim - axis - 1))
        neighbours = x.index_select(axis, taps.long().clamp(0, size - 1).flatten()).unflatten(axis, taps.shape)
        x = (neighbours * weights).sum(axis + 1)
    return x


def upsample(x: Tensor, scales: Sequence[float], *, mode: str = "nearest") -> Tensor:
    """Also Resize, in opset 10."""
    for axis, scale in enumerate(scales):
        x = resize(
            x,
            scales=[scale],
            axes=[axis],
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode="ceil" if scale < 1 else "floor",
        )
    return x
