import pytest
import torch

from trojscan.lab.architectures import FAMILIES
from trojscan.network.classifier import Classifier
from trojscan.network.replay import Replayer

SHAPE = (1, 16, 16)


def forward(images):
    return [images.flatten(1)[:, :3].sin(), images.flatten(1) * 2]


def replayed(capture, sizes):
    """Checks each batch's outputs and gradient against those of `forward`."""
    replayer = Replayer(forward, 64, capture)
    for size in sizes:
        images = torch.rand(size, *SHAPE, requires_grad=True)
        found, expected = replayer(images), forward(images)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(outputs[0].sum(), images) for outputs in (found, expected)))


def test_batches_of_similar_size_share_one_graph():
    captured, served = [], []

    def capture(function, samples):
        captured.append(len(samples))
        return lambda images: served.append(len(images)) or function(images)

    replayed(capture, [5, 16, 3] * 5 + [40] * 3 + [100] * 20)
    assert captured == [16]
    assert served == [16] * 8


def refuse(function, samples):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("capture", [refuse, lambda function, samples: lambda images: function(0 * images + samples)])
def test_a_graph_that_fails_or_disagrees_is_not_used(capture):
    replayed(capture, [7] * 12)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_gradients_match_eager_ones_on_cuda(family):
    classifier = Classifier(FAMILIES[family](SHAPE, 5, 8).eval().cuda(), SHAPE, device="cuda")
    batches = torch.rand(2, 12, *SHAPE)
    found = [classifier.gradient(batches[step % 2], lambda outputs, _: outputs.logits[:, 1])[0] for step in range(14)]
    for eager, replay in zip(found[:2], found[-2:], strict=True):
        assert torch.cosine_similarity(eager.flatten(), replay.flatten(), 0) > 0.99
