import gc
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trojscan.network.replay import CAPTURE_LOCK, Replayer

SHAPE = (1, 16, 16)


def forward(images):
    return [images.flatten(1)[:, :3].sin(), images.flatten(1) * 2]


def replayed(sizes, *capture):
    """Checks each batch's outputs and gradient against those of `forward`."""
    replayer = Replayer(forward, 64, *capture)
    for size in sizes:
        images = torch.rand(size, *SHAPE, requires_grad=True)
        found, expected = replayer(images), forward(images)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(outputs[0].sum(), images) for outputs in (found, expected)))
    return replayer


def test_batches_of_similar_size_share_one_graph():
    captured, served = [], []

    def capture(function, samples):
        captured.append(len(samples))
        return lambda images: served.append(len(images)) or function(images)

    replayed([5, 16, 3] * 5 + [40] * 3 + [100] * 20, capture)
    assert captured == [16]
    assert served == [16] * 8


def refuse(function, samples):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("capture", [refuse, lambda function, samples: lambda images: function(0 * images + samples)])
def test_a_graph_that_fails_or_disagrees_is_not_used(capture):
    replayed([7] * 12, capture)


def test_nothing_is_captured_while_a_model_is_being_set_up():
    captured = []
    with CAPTURE_LOCK:
        replayed([7] * 12, lambda function, samples: captured.append(samples))
    assert not captured


class Graph(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats the same operations on the same memory."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        with torch.no_grad():
            for operation, args, kwargs, result in self.calls:
                result.data.copy_(operation(*args, **kwargs))

    def pool(self):
        return None


@pytest.fixture
def cuda(monkeypatch):
    """Streams and graphs that behave as torch's do, down to the stream that a failed capture leaves current."""
    main = SimpleNamespace(wait_stream=lambda other: None)
    state = SimpleNamespace(main=main, current=main, graphs=[], fails=False)

    @contextmanager
    def stream(other):
        before, state.current = state.current, other
        try:
            yield
        finally:
            state.current = before

    @contextmanager
    def capturing(graph, pool=None, *, stream, capture_error_mode):
        assert capture_error_mode == "thread_local"
        state.graphs.append(weakref.ref(graph))
        before, state.current = state.current, stream
        with graph:
            yield
        if state.fails:
            raise RuntimeError("operation failed due to a previous error during capture")
        state.current = before

    monkeypatch.setattr(torch.cuda, "Stream", lambda: SimpleNamespace(wait_stream=main.wait_stream))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: state.current)
    for name, value in {"stream": stream, "graph": capturing, "CUDAGraph": Graph}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    return state


def test_graphs_are_replayed_and_die_with_their_owner(cuda):
    gc.disable()
    try:
        replayer = replayed([7] * 12)
        assert [graph().replays for graph in cuda.graphs] == [5, 5]  # the check, and four calls
        del replayer
        assert [graph() for graph in cuda.graphs] == [None, None]
    finally:
        gc.enable()


def test_a_failed_capture_restores_the_stream(cuda):
    cuda.fails = True
    replayed([7] * 12)
    assert len(cuda.graphs) == 1
    assert cuda.current is cuda.main
