"""What the tests of loading share."""

import io

import pytest
import torch
from torch import nn

from trojscan.base.errors import UnscannableError
from trojscan.loading.checkpoints import load_networks
from trojscan.run import sources
from trojscan.zoo.entry import ModelEntry

IMAGES = torch.rand(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def to_bytes(value, **options):
    sink = io.BytesIO()
    torch.save(value, sink, **options)
    return sink.getvalue()


def located(uri, architecture=None):
    (found,) = sources.locate([ModelEntry("m", str(uri), architecture=architecture)])
    if isinstance(found, UnscannableError):
        raise found
    return found[0]


def networks(source, **options):
    """`source` is a file's bytes, or a path."""
    if isinstance(source, bytes):
        return load_networks({"file": source}, **options)
    return load_networks(sources.read(located(source, options.get("architecture"))), **options)


def refusal(source, **options):
    with pytest.raises(UnscannableError) as caught:
        networks(source, **options)
    return caught.value


def logits(module, images=IMAGES):
    with torch.no_grad():
        output = module(images)
    return output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)


def assert_networks(source, models, images=IMAGES, tolerance=1e-5, **options):
    found = networks(source, **options)
    assert len(found) == len(models)
    for loaded, model in zip(found, models, strict=True):
        expected = logits(model.eval(), images)
        torch.testing.assert_close(logits(loaded.module, images), expected, atol=tolerance, rtol=tolerance)
    return found


def tiny(classes=3):
    layers = [nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16, classes)).eval()


def settled(model, images=IMAGES):
    """With batch-norm statistics of these images, so that its logits depend on every layer."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.momentum = 1
    logits(model.train(), images)
    return model.eval()
