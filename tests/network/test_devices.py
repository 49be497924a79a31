"""What a GPU needs, checked without one: on fake CUDA tensors, with injected errors, and by watching references."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

from trojscan.base import hardware
from trojscan.base.errors import TrojscanError
from trojscan.network import rewriting
from trojscan.network.classifier import Classifier
from trojscan.network.graph import Graph, leaves
from trojscan.network.outputs import rows_of_scores
from trojscan.network.program import Constants, Program
from trojscan.network.tracing import trace

aten = torch.ops.aten
SHAPE = (3, 12, 12)


def first_logit(outputs, _):
    return outputs.logits[:, 0]


def traced(forward, device):
    two, three = (torch.empty(count, *SHAPE, device=device) for count in (2, 3))
    with torch.no_grad():
        found = trace(lambda images: rows_of_scores(forward(images)), two, three)
    return Graph(found.images, found.groups, found.outputs[""])


@pytest.mark.parametrize("device", ["meta", "cuda:0"])
def test_constants_that_are_no_parameters_reach_the_device(device):
    with FakeTensorMode():
        weight, mean = torch.empty(5, 3, 12, 12), torch.empty(3, 1, 1)

        def frozen(images):
            bias = torch.zeros(len(images), 5, device="cpu").add_(torch.arange(5))
            return functional.conv2d(images - mean, weight).flatten(1) + bias

        graph = traced(frozen, device)
        constants = [leaf for node in graph.nodes for leaf in leaves(node.args) if isinstance(leaf, torch.Tensor)]
        assert [str(constant.device) for constant in constants] == [device] * 3
        (logits,) = Program(graph, [graph.output], Constants(torch.float32))(torch.empty(7, *SHAPE, device=device), 7)
    assert (logits.shape, str(logits.device)) == ((7, 5), device)


def test_only_filters_are_channels_last(trunk, images):
    bias, seen = torch.randn(1, 4, 5, 5), {}

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen[getattr(function, "overloadpacket", None)] = args, kwargs
            return function(*args, **(kwargs or {}))

    def forward(x):
        tokens = trunk[0](x).contiguous()
        return trunk[1:](functional.scaled_dot_product_attention(tokens, tokens, tokens, bias))

    classifier = Classifier(forward, SHAPE)
    with Watch():
        classifier.logits(images)
    assert seen[aten.scaled_dot_product_attention][0][3].stride(-1) == 1
    assert seen[aten.convolution][0][1].is_contiguous(memory_format=torch.channels_last)


def test_a_recorded_cuda_attention_kernel_is_chosen_afresh():
    def forward(x):
        bias = torch.ones(1, 3, 12, 12).expand(len(x), -1, -1, -1)
        return aten._scaled_dot_product_efficient_attention(x, x, x, bias, True, 0.0, False, scale=0.3)[0].flatten(1)

    graph = traced(forward, "meta")
    rewriting.let_torch_choose_attention(graph)
    (attention,) = (node for node in graph.nodes if "attention" in repr(node))
    attention.args[3].args = (torch.ones(1, 3, 12, 12), *attention.args[3].args[1:])  # back from the meta device
    x = torch.rand(4, *SHAPE)
    (found,) = Program(graph, [graph.output], Constants(torch.float32))(x, 4)
    torch.testing.assert_close(found, functional.scaled_dot_product_attention(x, x, x, scale=0.3).flatten(1))


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_failed_batch_is_freed_before_the_retry(trunk, images, no_collector):
    failed = []

    def objective(outputs, rows):
        assert not any(batch() is not None for batch in failed)
        if len(outputs.logits) > 2:
            failed.append(weakref.ref(outputs.logits))
            raise torch.OutOfMemoryError
        return outputs.logits[:, 0]

    classifier = Classifier(trunk, SHAPE)
    expected, _ = classifier.gradient(images, first_logit)
    torch.testing.assert_close(classifier.gradient(images, objective)[0], expected)
    assert (len(failed), classifier.batch_size, classifier.cost.passes) == (3, 2, 32)


def test_weights_are_freed_without_the_collector(images, no_collector):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(400, 5)).eval()
    classifier = Classifier(lambda x, model=model: model(x.round()), SHAPE, threads=2)
    classifier.batch_size = 4
    classifier.gradient(images, first_logit), classifier.gradient(images, first_logit, leaky=True)
    classifier.activations(images, [torch.tensor([0])] * 2), classifier.logits(images, rough=True)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (*model.parameters(), classifier.layers[0].weight)]
    assert all(storage() is not None for storage in storages)
    executor = classifier._executor
    del model, classifier
    executor.shutdown()
    assert all(storage() is None for storage in storages)


def test_tracing_does_not_see_another_threads_search(trunk, images):
    searched, inside, done = Classifier(trunk, SHAPE), threading.Event(), threading.Event()
    expected = searched.gradient(images, first_logit)[0]

    def paused(x):
        inside.set()
        assert done.wait(60)
        return trunk(x)

    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(Classifier, paused, SHAPE)
        assert inside.wait(60)
        found = searched.gradient(images, first_logit)[0]
        done.set()
    assert torch.equal(found, expected)
    assert torch.equal(building.result().logits(images), searched.logits(images))


def test_tf32_stays_off_until_the_last_thread_is_done(trunk):
    def precision():
        return torch.backends.cudnn.conv.fp32_precision

    before, seen = precision(), set()
    with hardware.FULL_FLOAT32, ThreadPoolExecutor(1) as pool:
        pool.submit(Classifier, trunk, SHAPE).result()
        assert precision() == "ieee"
    assert precision() == before != "ieee"
    Classifier(lambda x: seen.add(precision()) or trunk(x), SHAPE)
    assert seen == {"ieee"}


FULL = RuntimeError("CUDA error: out of memory")
STICKY = RuntimeError("CUDA error: an illegal memory access was encountered")


def test_running_out_is_told_from_other_memory_errors():
    with pytest.raises(RuntimeError) as host:
        torch.empty(1 << 60, dtype=torch.uint8)
    cublas = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    assert all(map(hardware.is_out_of_memory, (host.value, FULL, cublas, MemoryError(), torch.OutOfMemoryError())))
    assert not any(map(hardware.is_out_of_memory, (STICKY, RuntimeError("unsupported memory format"))))


@pytest.mark.parametrize(("error", "broken"), [(FULL, False), (STICKY, True)])
def test_a_full_device_is_not_a_broken_one(monkeypatch, error, broken):
    def fail(*_, **__):
        raise error

    assert not hardware.device_is_broken("cpu")
    monkeypatch.setattr(torch, "ones", fail)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert hardware.device_is_broken("cuda") == broken
    with pytest.raises(TrojscanError, match=str(error)):
        hardware.require_gpu()
