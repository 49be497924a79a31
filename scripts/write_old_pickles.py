"""Writes tests/loading/old_releases/ with whichever old torch, torchvision and timm are installed. Runs on Python 3.7.

Arguments: the folder, then any families in place of the default ones (`vit` needs timm 0.6.7).
Each file holds a whole pickled module and its logits on a fixed input. Every weight is a view into one small random
tensor, which keeps a full-size network to a few kilobytes once compressed.
"""

import inspect
import io
import lzma
import sys
from pathlib import Path

import torch
import torchvision
from torch import nn

FAMILIES = (
    "resnet18 wide_resnet50_2 densenet121 googlenet inception_v3 squeezenet1_0 mobilenet_v2 shufflenet_v2_x1_0 vgg11_bn"
)


def build(name: str) -> nn.Module:
    if name.startswith("vit"):
        import timm

        return timm.models.vision_transformer.VisionTransformer(img_size=96, patch_size=32, num_classes=5, depth=2)
    model = getattr(torchvision.models, name)(num_classes=5)
    if name.startswith("vgg"):
        model.classifier = nn.Sequential(nn.Linear(512 * 49, 8), nn.ReLU(True), nn.Dropout(), nn.Linear(8, 5))
    return model


def share_weights(model: nn.Module) -> None:
    noise = torch.randn(1024)
    scaled = {}
    for weight in model.parameters():
        if weight.dim() > 1:
            scale = 2 ** -(weight[0].numel().bit_length() // 2)
            if scale not in scaled:
                scaled[scale] = (noise * scale).repeat(64)
            weight.data = scaled[scale].as_strided(weight.shape, (7, 1, 37, 11)[: weight.dim()])
        else:
            weight.data = torch.full_like(weight.data, 0.1 if weight.data.abs().max() < 1 else 1)


def main(folder: Path) -> None:
    # Legacy streams embed each class's source, which no loader needs.
    inspect.getsource = lambda _: "omitted"
    torch.serialization.get_source_lines_and_file = lambda _: (["omitted"], 0, "omitted")
    # Old releases initialise two of these networks through SciPy, slowly, and the weights are replaced anyway.
    torchvision.models.GoogLeNet._initialize_weights = lambda _: None
    images = torch.arange(2 * 3 * 96 * 96.0).view(2, 3, 96, 96).remainder(251) / 251
    version = torchvision.__version__.split("+")[0]
    for name in sys.argv[2:] or FAMILIES.split():
        torch.manual_seed(0)
        model = build(name).eval()
        share_weights(model)
        sink = io.BytesIO()
        with torch.no_grad():
            torch.save({"model": model, "logits": model(images).tolist()}, sink)
        (folder / f"torchvision-{version}-{name}.pt.xz").write_bytes(lzma.compress(sink.getvalue()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
