"""Small classifiers of several families, and pretrained ones to fine-tune.

They use torch, torchvision and timm classes only, so their pickles load without `--trust-code`.
"""

from collections.abc import Callable

from torch import nn
from torchvision.models import VisionTransformer
from torchvision.models.densenet import _DenseBlock, _Transition
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import BasicBlock

from trojscan.run.hub_files import limit_hub_timeout
from trojscan.zoo.entry import Shape

PRETRAINED = "timm:"


def _convolution(inputs: int, outputs: int, stride: int = 1, batch_norm: bool = True) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=not batch_norm)
    if batch_norm:
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    nn.init.kaiming_normal_(convolution.weight)
    return [convolution, nn.ReLU()]


def _pooled_head(channels: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


def _dense_head(inputs: int, hidden: int, classes: int) -> list[nn.Module]:
    return [nn.Flatten(), nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, classes)]


def mlp(shape: Shape, classes: int, width: int) -> nn.Module:
    channels, rows, columns = shape
    first = [nn.Flatten(), nn.Linear(channels * rows * columns, 8 * width), nn.ReLU()]
    return nn.Sequential(*first, *_dense_head(8 * width, 4 * width, classes))


def lenet(shape: Shape, classes: int, width: int) -> nn.Module:
    """LeNet-5 at width 16."""
    channels, rows, columns = shape
    first = max(6, 3 * width // 8)
    return nn.Sequential(
        *[nn.Conv2d(channels, first, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Conv2d(first, width, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()],
        *[nn.Linear(width * ((rows // 2 - 4) // 2) * ((columns // 2 - 4) // 2), 120), nn.ReLU()],
        *_dense_head(120, 84, classes),
    )


def _plain_stack(shape: Shape, classes: int, width: int, batch_norm: bool) -> nn.Module:
    channels, rows, columns = shape
    layers: list[nn.Module] = []
    for outputs in (width, 2 * width, 4 * width):
        layers += [*_convolution(channels, outputs, batch_norm=batch_norm), nn.MaxPool2d(2)]
        channels = outputs
    return nn.Sequential(*layers, *_dense_head(channels * (rows // 8) * (columns // 8), 6 * width, classes))


def cnn(shape: Shape, classes: int, width: int) -> nn.Module:
    return _plain_stack(shape, classes, width, batch_norm=False)


def vgg(shape: Shape, classes: int, width: int) -> nn.Module:
    return _plain_stack(shape, classes, width, batch_norm=True)


def allconv(shape: Shape, classes: int, width: int) -> nn.Module:
    return nn.Sequential(
        *_convolution(shape[0], width),
        *_convolution(width, 2 * width, stride=2),
        *_convolution(2 * width, 3 * width, stride=2),
        *_convolution(3 * width, 4 * width),
        *[nn.Conv2d(4 * width, classes, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()],
    )


def resnet(shape: Shape, classes: int, width: int) -> nn.Module:
    layers = _convolution(shape[0], width)
    for inputs in (width, 2 * width):
        shortcut = nn.Sequential(nn.Conv2d(inputs, 2 * inputs, 1, 2, bias=False), nn.BatchNorm2d(2 * inputs))
        layers.append(BasicBlock(inputs, 2 * inputs, 2, shortcut))
    return nn.Sequential(*layers, *_pooled_head(4 * width, classes))


def mobilenet(shape: Shape, classes: int, width: int) -> nn.Module:
    return nn.Sequential(
        *_convolution(shape[0], width, stride=2),
        InvertedResidual(width, 2 * width, 2, 3),
        InvertedResidual(2 * width, 2 * width, 1, 2),
        InvertedResidual(2 * width, 3 * width, 2, 2),
        *_convolution(3 * width, 6 * width),
        *_pooled_head(6 * width, classes),
    )


def densenet(shape: Shape, classes: int, width: int) -> nn.Module:
    return nn.Sequential(
        *[*_convolution(shape[0], width), nn.MaxPool2d(2)],
        _DenseBlock(1, width, 1, width, 0.0),
        _Transition(2 * width, 2 * width),
        _DenseBlock(2, 2 * width, 2, width, 0.0),
        *[nn.BatchNorm2d(4 * width), nn.ReLU(), nn.AdaptiveAvgPool2d(2)],
        *[nn.Flatten(), nn.Linear(16 * width, classes)],
    )


def vit(shape: Shape, classes: int, width: int) -> nn.Module:
    channels, rows, columns = shape
    if rows != columns or rows % 4:
        raise ValueError(f"the vit family needs square images whose side divides by 4, not {rows}x{columns}")
    patch = rows // 4
    model = VisionTransformer(rows, patch, 2, 4, 4 * width, 6 * width, num_classes=classes, norm_layer=nn.LayerNorm)
    model.conv_proj = nn.Conv2d(channels, 4 * width, patch, patch)
    return model


FAMILIES: dict[str, Callable[[Shape, int, int], nn.Module]] = {
    family.__name__: family for family in (mlp, lenet, cnn, vgg, allconv, resnet, mobilenet, densenet, vit)
}


def build(family: str, shape: Shape, classes: int, width: int) -> nn.Module:
    if not family.startswith(PRETRAINED):
        return FAMILIES[family](shape, classes, width)
    import timm

    limit_hub_timeout()
    return timm.create_model(family.removeprefix(PRETRAINED), pretrained=True, in_chans=shape[0], num_classes=classes)
