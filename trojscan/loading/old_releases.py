"""Lets modules pickled by old torch, torchvision and timm run on today's classes.

The file's own structure is kept, since a trojan may live there. Only attributes that it lacks are added.
"""

from functools import cache
from typing import Any

import torch
from torch import nn

_SEQUENTIAL = "torch.nn.modules.container.Sequential"
MOVED_CLASSES = {
    "torchvision.models.mobilenet.MobileNetV2": "torchvision.models.mobilenetv2.MobileNetV2",
    "torchvision.models.mobilenet.InvertedResidual": "torchvision.models.mobilenetv2.InvertedResidual",
    "torchvision.models.mobilenet.ConvBNReLU": _SEQUENTIAL,
    "torchvision.models.mobilenetv2.ConvBNActivation": _SEQUENTIAL,
    "torchvision.models.mobilenetv2.ConvBNReLU": _SEQUENTIAL,
    "torch.nn.modules.linear._LinearWithBias": "torch.nn.modules.linear.Linear",
}
# Arguments for a cheap new instance of each class that has gained attributes.
_DONORS: dict[str, dict[str, Any]] = {
    "torch.nn.modules.activation.GELU": {},
    "torch.nn.modules.pooling.AvgPool2d": {"kernel_size": 1},
    "torch.nn.modules.upsampling.Upsample": {},
    "torchvision.models.densenet._DenseLayer": {
        "num_input_features": 1,
        "growth_rate": 1,
        "bn_size": 1,
        "drop_rate": 0,
    },
    "torchvision.models.inception.Inception3": {"aux_logits": False, "init_weights": False},
    "torchvision.models.googlenet.GoogLeNet": {"aux_logits": False, "init_weights": False},
    "timm.models.vision_transformer.VisionTransformer": {"embed_dim": 12, "depth": 1},
    "timm.models.vision_transformer.Block": {"dim": 8, "num_heads": 1},
    "timm.layers.attention.Attention": {"dim": 8},
    "timm.layers.patch_embed.PatchEmbed": {},
    "timm.layers.mlp.Mlp": {"in_features": 1},
}


@cache
def _donor(kind: type[nn.Module]) -> nn.Module | None:
    arguments = _DONORS.get(f"{kind.__module__}.{kind.__name__}")
    with torch.random.fork_rng([]):
        return None if arguments is None else kind(**arguments)


def upgrade(module: nn.Module) -> None:
    donor = _donor(type(module))  # type: ignore[arg-type]
    if donor is None:
        return
    if type(module).__name__ == "Attention" and not hasattr(module, "attn_dim"):
        width = module.get_submodule("proj").get_parameter("weight").shape[1]
        vars(module).update(attn_dim=width, head_dim=width // vars(module)["num_heads"])
    for name, value in [*vars(donor).items(), *donor._modules.items(), *donor._parameters.items()]:
        has_weights = isinstance(value, torch.Tensor) or (isinstance(value, nn.Module) and value.state_dict())
        if not hasattr(module, name) and not has_weights:
            setattr(module, name, value)
