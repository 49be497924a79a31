"""Runs a module once and notes every tensor operation, and every look at a tensor's values.

A dispatch mode sees eager, traced and scripted modules alike. It keeps no activations, only their shapes.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from trojscan.base.errors import Cause, UnscannableError
from trojscan.network.graph import leaves, map_leaves

aten = torch.ops.aten
MAX_OPERATIONS = 50_000
# These reach a tensor's memory without the dispatcher.
_READS_ITSELF = frozenset(
    """tolist numpy __array__ data_ptr const_data_ptr untyped_storage storage _typed_storage __dlpack__ __repr__
    __format__ __reduce_ex__ __deepcopy__ __float__ __int__ __index__ __complex__ apply_ map_ map2_""".split()
)
_READS_LISTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})
_SCRIPT_READS = ("prim::tolist", "aten::str", "aten::format", "aten::percentFormat")
# Which of these stand for a `reshape` or a `linear` depends on the strides, and so on the batch size.
_CHOSEN_BY_TORCH = (aten.clone, aten._unsafe_view, aten.as_strided_, aten.mm, aten.bmm, aten.addmm, aten.add, aten.add_)


@dataclass(eq=False)
class Seen:
    """A tensor as it was when an operation made or first used it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    value: Tensor | None = None  # only where no operation made it


class Call(NamedTuple):
    operation: Any  # or, where Python read values, the name of the function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Recording(NamedTuple):
    images: Seen
    calls: list[Call]
    outputs: dict[str, Seen]
    values: dict[str, Tensor]  # of the outputs


def branches_on_input(how: str) -> UnscannableError:
    return UnscannableError(
        Cause.UNSUPPORTED,
        f"The model's control flow depends on its input ({how}), so a hidden branch could escape the scan; "
        "review its code.",
    )


@cache
def _takes_device(operation: Any) -> bool:
    return any(argument.name == "device" and argument.kwarg_only for argument in operation._schema.arguments)


class _Operations(TorchDispatchMode):
    """Also runs everything on `device`: `Module.to` misses the constants of frozen, traced and exported code."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.seen = WeakIdKeyDictionary()
        self._device = device

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes a second

    def known(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if (seen := self.seen.get(value)) is None:
            seen = self.made(value)
            seen.value = self._placed(value).detach()
        return seen

    def made(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        self.seen[value] = seen = Seen(tuple(value.shape), value.dtype)
        return seen

    def _placed(self, value: Any) -> Any:
        return value.to(self._device) if isinstance(value, Tensor) and value.device != self._device else value

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(self.calls) > MAX_OPERATIONS:
            raise UnscannableError(
                Cause.TOO_LARGE, f"One pass takes more than the limit of {MAX_OPERATIONS:,} operations."
            )
        if operation is aten._convolution.default:  # what traced TorchScript calls, with extra backend flags
            operation, args = aten.convolution.default, args[:9]
        kwargs = (kwargs or {}) | ({"device": self._device} if _takes_device(operation) else {})
        arguments = map_leaves(self.known, (args, kwargs))
        if operation is aten.lift_fresh.default:  # a literal, which the module may go on to change
            arguments[0][0].value = arguments[0][0].value.clone()
        args, kwargs = map_leaves(self._placed, (args, kwargs))
        result = operation(*args, **kwargs)
        self.calls.append(Call(operation, arguments[0], arguments[1], map_leaves(self.made, result)))
        return result


class _Reads(TorchFunctionMode):
    def __init__(self, operations: _Operations) -> None:
        super().__init__()
        self._operations = operations

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, seen = getattr(function, "__name__", ""), self._operations.seen
        arguments = [*args, *(kwargs or {}).values()]
        if name in _READS_ITSELF:
            read = arguments
        elif name in _READS_LISTS:
            read = [argument for argument in arguments if isinstance(argument, list | tuple)]
        else:
            read = arguments[1:] if name == "tensor_split" else []
        if tensors := tuple(seen[leaf] for leaf in leaves(read) if isinstance(leaf, Tensor) and leaf in seen):
            self._operations.calls.append(Call(name, tensors, {}, None))
        if name == "__set__" and function.__self__ is Tensor.data and args[1] in seen:  # as binary networks do
            seen[args[0]] = seen[args[1]]
        return function(*args, **(kwargs or {}))


def record(forward: Callable[[Tensor], dict[str, Tensor]], images: Tensor) -> Recording:
    operations = _Operations(images.device)
    with (
        torch.enable_grad(),  # keeps attention off its fused path, which has no gradient
        torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None),  # type: ignore[arg-type,return-value]
        torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
    ):
        inputs = images.clone().requires_grad_().clone()  # autograd lets nothing change a leaf in place
        source = operations.made(inputs)
        with operations, _Reads(operations):
            outputs = forward(inputs)
    return Recording(
        source, operations.calls, map_leaves(operations.known, outputs), map_leaves(Tensor.detach, outputs)
    )


def _arithmetic(recording: Recording) -> Counter[Any]:
    operations = [call.operation for call in recording.calls if not isinstance(call.operation, str)]
    packets = (operation.overloadpacket for operation in operations if not operation.is_view)
    return Counter(packet for packet in packets if packet not in _CHOSEN_BY_TORCH)


def differs_alone(forward: Callable[[Tensor], dict[str, Tensor]], images: Tensor, together: Recording) -> bool:
    """Whether the first image gets other scores, or other operations, on its own than in its recorded batch."""
    try:
        alone = record(forward, images[:1])
    except (RuntimeError, IndexError, ValueError):  # as after a bare `squeeze()`; nobody can deploy it so
        return False
    rows = [
        (alone.values.get(name), scores[:1]) for name, scores in together.values.items() if len(scores) == len(images)
    ]
    return _arithmetic(alone) != _arithmetic(together) or not all(
        row is not None and row.numel() == first.numel() and agree(row.reshape(first.shape), first)
        for row, first in rows
    )


def agree(found: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-2 * expected.nan_to_num(neginf=0).abs().max().item() + 1e-5
    return found.shape == expected.shape and torch.allclose(found.float(), expected.float(), rtol=0, atol=tolerance)


def _scripts(module: Any) -> Iterator[Any]:
    if isinstance(module, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        yield module
    elif isinstance(module, nn.Module):
        for child in module.children():
            yield from _scripts(child)


def refuse_scripted_reads(module: Any) -> None:
    """TorchScript's interpreter reads values where neither mode sees it."""
    for script in _scripts(module):
        graph = getattr(script, "inlined_graph", None)
        for kind in _SCRIPT_READS if graph is not None else ():
            for node in graph.findAllNodes(kind):  # type: ignore[union-attr]
                if any("Tensor" in value.type().annotation_str for value in node.inputs()):
                    raise branches_on_input(f"it reads a tensor with {kind}")
