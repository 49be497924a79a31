import pytest
import torch
from torch import nn


@pytest.fixture
def images():
    """Smooth 8-bit images with 3 channels and 12 pixels a side."""
    coarse = torch.rand(16, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    return (nn.functional.interpolate(coarse, 12, mode="bilinear") * 255).round() / 255


@pytest.fixture
def trunk(images):
    """Five classes, centred so that `images` fall into several of them."""
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(100, 5)).eval()
    model[-1].bias.data -= model(images).mean(0).detach()
    return model
