"""A TorchScript file as a torch module that needs no trust: its code is read as data, and `torch.jit` never sees it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from torch import Tensor, nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading.graph_limits import BoundedAllocation
from trojscan.loading.torchscript_archive import Archive
from trojscan.loading.torchscript_interpreter import Interpreter, is_listed
from trojscan.loading.torchscript_values import Fields, Instance, Packed, Quantised, keeps_state


class TorchScriptModule(nn.Module):
    """`unlisted` names the operators in its code that are refused if a call reaches them."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        with _bounded():
            archive = Archive(content)
        self._script, self._root = archive.script, archive.root
        if not isinstance(self._root, Instance) or "forward" not in self._root.kind.methods:
            raise UnscannableError(Cause.UNSUPPORTED, "The TorchScript file has no `forward` method to scan.")
        signature = self._root.kind.methods["forward"].args
        if len(signature.args) < 2 or len(signature.args) - len(signature.defaults) > 2:
            names = ", ".join(argument.arg for argument in signature.args[1:])[:200]
            raise UnscannableError(
                Cause.UNSUPPORTED, f"The model takes ({names}), not one batch of images; export it with that alone."
            )
        self._register_stored()
        self.unlisted = sorted(name for name in self._script.code.operators if not is_listed(name))
        self.description = f"TorchScript {self._root.kind.name.rpartition('.')[2][:100]}"

    def _register_stored(self) -> None:
        pending: list[Any] = [self._root, self._script.constants]
        while pending:
            value = pending.pop()
            if isinstance(value, Tensor):
                self._script.placed[value] = value
            elif isinstance(value, Instance | Packed | Quantised | list | tuple | dict):
                if id(value) in self._script.stored:
                    continue
                self._script.stored[id(value)] = value
                if isinstance(value, Instance) and "training" in value.attributes:
                    value.attributes["training"] = False
                parts = vars(value) if isinstance(value, Instance | Packed | Quantised) else value
                pending += parts.values() if isinstance(parts, dict) else parts

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._script.placed = {stored: fn(placed) for stored, placed in self._script.placed.items()}
        return self

    def _changes(self) -> int:
        return sum(tensor._version for pair in self._script.placed.items() for tensor in pair)

    def forward(self, images: Tensor) -> Any:
        run, root, changes = Interpreter(self._script, images.device), self._root, self._changes()

        def hooks(name: str) -> list[str]:
            return run.evaluate(root.kind.constants[name], {}) if name in root.kind.constants else []

        with _bounded():
            inputs: tuple[Any, ...] = (images,)
            for hook in hooks("__forward_pre_hooks__"):
                if (changed := run.call_method(root, hook, inputs)) is not None:
                    inputs = changed if isinstance(changed, tuple) else (changed,)
            output = run.call_method(root, "forward", *inputs)
            for hook in hooks("__forward_hooks__"):
                if (changed := run.call_method(root, hook, inputs, output)) is not None:
                    output = changed
            if self._changes() != changes:
                raise keeps_state("its stored tensors")
            return _plain(output, run)


@contextmanager
def _bounded() -> Iterator[None]:
    try:
        with BoundedAllocation():
            yield
    except RecursionError:
        raise UnscannableError(Cause.TOO_LARGE, "The TorchScript code is past the limit on nesting.") from None


def _plain(value: Any, run: Interpreter) -> Any:
    run.step()
    match value:
        case Fields():
            return _plain(dict(zip(value.names, value, strict=True)), run)
        case Instance():
            return _plain(value.attributes, run)
        case Quantised():
            return value.values
        case dict():
            return {key: _plain(item, run) for key, item in value.items()}
        case list() | tuple():
            return type(value)(_plain(item, run) for item in value)
    return value
