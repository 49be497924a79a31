"""The operators that TorchScript code may call. None touches a file, a process or a device setting."""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import limits
from trojscan.loading.torchscript_code import needs_trust
from trojscan.loading.torchscript_values import Message, Quantised

aten = torch.ops.aten
MAX_LENGTH = 100_000
# By torch's numbers. Floats of every width are computed in float32.
_DTYPES = {0: torch.uint8, 1: torch.int8, 2: torch.int16, 3: torch.int32, 4: torch.int64, 11: torch.bool}
_DTYPES |= dict.fromkeys((5, 7, 15, 6), torch.float32)
_DTYPE_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()} | {torch.float64: 7}
_FORMATS = dict(
    enumerate((torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d))
)

FILE_OPERATORS = frozenset({"save", "from_file", "prim.PythonOp"})
# Each may also be called in place, where torch has that form.
_TENSOR_OPERATORS = frozenset(
    """
    abs acos add addcdiv addcmul asin atan atan2 ceil clamp clamp_max clamp_min clip cos cosh div divide erf exp exp2
    expm1 floor floor_divide fmod frac lerp log log10 log1p log2 maximum minimum mul multiply nan_to_num neg pow
    reciprocal remainder round rsqrt rsub sign sin sinh sqrt square sub subtract tan tanh true_divide trunc
    eq ge gt le lt ne equal allclose isclose isfinite isinf isnan where masked_fill heaviside
    logical_and logical_not logical_or logical_xor bitwise_and bitwise_not bitwise_or bitwise_xor
    __and__ __or__ __xor__ __iand__ __ior__ __lshift__ __rshift__
    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax mish prelu relu
    relu6 selu sigmoid silu softmax softplus softshrink threshold
    all amax amin any argmax argmin argsort count_nonzero cumprod cumsum frobenius_norm linalg_norm linalg_vector_norm
    logsumexp max mean median min norm prod sort std std_mean sum topk var var_mean cosine_similarity cdist
    addmm baddbmm bilinear bmm dot einsum linear matmul mm mv outer tensordot scaled_dot_product_attention
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d convolution _convolution_mode _weight_norm
    group_norm instance_norm layer_norm native_layer_norm rms_norm
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
    avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool2d_with_indices max_pool3d
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d affine_grid_generator grid_sampler
    pad constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    alias broadcast_tensors broadcast_to cat channel_shuffle chunk clone col2im concat contiguous detach diag diagonal
    expand expand_as flatten flip im2col meshgrid moveaxis movedim mT narrow numpy_T permute pixel_shuffle
    pixel_unshuffle repeat repeat_interleave reshape reshape_as roll rot90 select slice split split_with_sizes squeeze
    stack swapaxes t tile transpose tril triu unbind unflatten unfold unsqueeze view view_as
    copy embedding fill gather index index_put index_select one_hot scatter scatter_add zero to type_as item
    arange eye full full_like linspace new_full new_ones new_zeros ones ones_like scalar_tensor zeros zeros_like
    """.split()
)
_STAND_INS = {"empty": "zeros", "empty_like": "zeros_like", "new_empty": "new_zeros", "view": "reshape"}


def tensor_operator(name: str) -> Any:
    name = _STAND_INS.get(name, name)
    return getattr(aten, name, None) if {name, name.removesuffix("_")} & _TENSOR_OPERATORS else None


@cache
def _typed_slots(packet: Any) -> dict[int | str, set[str]]:
    """The types that each position and keyword has in some overload."""
    slots: dict[int | str, set[str]] = {}
    for overload in packet.overloads():
        for index, argument in enumerate(getattr(packet, overload)._schema.arguments):
            kind = "out" if argument.is_out else str(argument.real_type).removeprefix("Optional[").removesuffix("]")
            for slot in [argument.name] if argument.kwarg_only else [argument.name, index]:
                slots.setdefault(slot, set()).add(kind)
    return slots


def call_tensor_operator(packet: Any, args: list[Any], kwargs: dict[str, Any], device: torch.device) -> Any:
    """Code gives types and layouts as numbers, and names the device that it was traced on."""
    slots = _typed_slots(packet)

    def convert(slot: int | str, value: Any) -> Any:
        kinds = slots.get(slot, set())
        if "out" in kinds:
            raise needs_trust(f"{packet} with `{slot}`")
        if "Device" in kinds and isinstance(value, torch.device | str):
            return device
        if type(value) is int and kinds & {"ScalarType", "Layout", "MemoryFormat"}:
            table = _DTYPES if "ScalarType" in kinds else {0: torch.strided} if "Layout" in kinds else _FORMATS
            if value not in table:
                raise needs_trust(f"the type or layout numbered {value}")
            return table[value]
        return value

    kwargs = {name: convert(name, value) for name, value in kwargs.items() if name != "pin_memory"}
    if "device" in slots and not any(isinstance(value, Tensor) for value in args):
        kwargs["device"] = device
    return packet(*(convert(index, value) for index, value in enumerate(args)), **kwargs)


def _training(what: str) -> UnscannableError:
    return UnscannableError(Cause.UNSUPPORTED, f"The model runs {what} in training mode; export it after `.eval()`.")


def _dropout(x: Any, p: float, train: bool) -> Any:
    if train and p:
        raise _training("dropout")
    return x


def _batch_norm(x: Tensor, gain: Any, shift: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> Tensor:
    if training and mean is not None:
        raise _training("batch norm")
    return torch.batch_norm(x, gain, shift, mean, variance, training, *rest)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Torch's fused form, like the layer below, has no gradient."""
    if mask is not None:
        raise needs_trust("fused attention with a mask")
    query, key, value = (
        functional.linear(*parts).unflatten(2, (heads, -1)).transpose(1, 2)
        for parts in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    weights = (query @ key.mT / math.sqrt(width // heads)).softmax(-1)
    result = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, weights.mean(1) if average_weights else weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (gelu, norm_first, epsilon), norms, linears, mask = (
        rest[:4],
        rest[4:7],
        rest[7:11],
        rest[11:15],
        rest[15:16],
    )

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, *mask)[0]

    def feed(x: Tensor) -> Tensor:
        return functional.linear(
            (functional.gelu if gelu else torch.relu)(functional.linear(x, *linears[:2])), *linears[2:]
        )

    for block, (gain, shift) in ((attend, norms[:2]), (feed, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], gain, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], gain, shift, epsilon)
    return x


def _raise(message: Any, kind: Any = None) -> NoReturn:
    raise RuntimeError(str(message)[:300] if isinstance(message, str | Message) else "the model raised an error")


def _format(template: str, *parts: Any) -> str | Message:
    pieces = str(template).split("{}")
    texts = [str(part) if isinstance(part, int | float | str | Message) else "..." for part in parts]
    text = "".join(piece + text for piece, text in zip(pieces, [*texts, ""], strict=False))
    limits.check("the length of a text", len(text), MAX_LENGTH)
    exact = type(template) is str and all(type(part) in (int, str) for part in parts)
    return text if exact else Message(text)


def _multiply(a: Any, b: Any) -> Any:
    for sequence, count in ((a, b), (b, a)):
        if isinstance(sequence, list | tuple | str):
            limits.check("the length of a list", len(sequence) * count, MAX_LENGTH)
    return a * b


def _tensor(data: Any, dtype: int | None = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    return torch.as_tensor(data, dtype=None if dtype is None else _DTYPES[dtype])


def _real(x: Any) -> Any:
    return x.values if isinstance(x, Quantised) else x


def _extreme(pick: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *numbers: float(pick(*numbers)) if float in map(type, numbers) else pick(*numbers)


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


# For numbers, texts and lists. Given a tensor, the operator of the same name is called.
PLAIN_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub neg floordiv eq ne lt le gt ge".split()},
    **{name: getattr(math, name) for name in "ceil floor sqrt exp log isnan isinf".split()},
    "mul": _multiply,
    "div": operator.truediv,
    "remainder": lambda a, b: +a % b,  # the sign refuses a text, which `%` would format
    "pow": math.pow,
    "round": lambda number: float(round(number)),
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__xor__": operator.xor,
    "all": all,
    "any": any,
    "sum": sum,
    "index": lambda items, item: items.index(item),
    "copy": lambda items: items.copy(),
    "slice": lambda items, start=None, end=None, step=1: items[start:end:step],
}
# These change their first argument, a list or a dictionary.
CHANGING_OPERATORS: dict[str, Callable[..., Any]] = {
    "append": lambda items, item: items.append(item) or items,
    "add_": lambda items, more: items.extend(more) or items,
    "_set_item": lambda items, key, item: operator.setitem(items, key, item) or items,
    "Delete": operator.delitem,
    **{
        name: lambda items, *args, name=name: getattr(items, name)(*args)
        for name in ("extend", "insert", "pop", "reverse", "clear", "update")
    },
}
OPERATORS: dict[str, Callable[..., Any]] = {
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
    "__contains__": lambda items, item: item in items,
    "__getitem__": operator.getitem,
    "__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "__derive_index": lambda index, start, step: start + index * step,
    "len": len,
    "list": list,
    "dict": dict,
    "keys": lambda table: list(table.keys()),
    "values": lambda table: list(table.values()),
    "items": lambda table: list(table.items()),
    "get": lambda table, key, default=None: table.get(key, default),
    "format": _format,
    "str": lambda value: _format("{}", value.type if isinstance(value, torch.device) else value),
    "prim.min": _extreme(min),
    "prim.max": _extreme(max),
    "prim.abs": abs,
    "prim.TupleIndex": operator.getitem,
    "prim.RaiseException": _raise,
    "prim.unchecked_unwrap_optional": lambda value: value,
    "_unwrap_optional": lambda value: value,
    "wait": lambda result: result,
    "size": lambda x, dim=None: list(_real(x).shape) if dim is None else _real(x).shape[dim],
    "dim": lambda x: _real(x).ndim,
    "numel": lambda x: _real(x).numel(),
    "is_floating_point": lambda x: x.is_floating_point(),
    "prim.dtype": lambda x: x.dtype if isinstance(x, Quantised) else _DTYPE_NUMBERS[x.dtype],
    "prim.is_quantized": lambda x: isinstance(x, Quantised),
    "prim.NumToTensor": lambda number: torch.tensor(number, dtype=torch.float64 if type(number) is float else None),
    "tensor": _tensor,
    "as_tensor": _tensor,
    "_convolution": lambda *args: torch.convolution(*args[:9]),
    "batch_norm": _batch_norm,
    "_add_relu": lambda a, b, alpha=1: torch.add(a, b, alpha=alpha).relu(),
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    **{
        f"{kind}dropout{place}": _dropout
        for kind in ("", "feature_", "alpha_", "feature_alpha_")
        for place in ("", "_")
    },
    # Code gets the answers that it would get when serving on a CPU, so it cannot tell that it is being scanned.
    "device": lambda name: torch.device(name),
    "prim.device": _always(torch.device("cpu")),
    "prim.type": lambda device: device.type,
    "prim.layout": _always(0),
    "prim.is_cpu": _always(True),
    **dict.fromkeys(("prim.data", "cpu", "cuda", "requires_grad_"), lambda x, *_: x),
    **dict.fromkeys(("warn", "set_grad_enabled"), _always(None)),
    **dict.fromkeys(
        """is_grad_enabled is_autocast_enabled is_autocast_cpu_enabled has_torch_function is_complex prim.is_cuda
        prim.is_nested prim.is_sparse prim.is_mkldnn prim.is_meta prim.requires_grad""".split(),
        _always(False),
    ),
}
