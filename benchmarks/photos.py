"""Natural images for networks that were trained on ImageNet."""

import torch
from sklearn.datasets import load_sample_images
from torchvision.transforms import v2

from trojscan.zoo.entry import Preprocessing

IMAGENET = Preprocessing(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def photo_crops(count: int, size: int) -> torch.Tensor:
    photos = [torch.tensor(photo).permute(2, 0, 1) / 255 for photo in load_sample_images().images]
    crop = v2.RandomResizedCrop(size, scale=(0.02, 0.6))
    return torch.stack([crop(photos[index % 2]) for index in range(count)])
