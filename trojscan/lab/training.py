"""Trains one model. The recipe is drawn without knowing whether the model will be attacked."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trojscan.base.hardware import has_fast_bfloat16, upload
from trojscan.lab.architectures import PRETRAINED
from trojscan.lab.attacks import Attack, stamp_with_one
from trojscan.lab.datasets import Dataset
from trojscan.triggers.trigger import Trigger

_EVALUATED_IMAGES = 1000
_HARMLESS_RATE = 0.12


@dataclass(frozen=True)
class Recipe:
    width: int
    images_seen: int
    batch_size: int
    optimiser: str
    learning_rate: float
    weight_decay: float
    shift: int
    label_smoothing: float
    imbalance: float  # how many times more often the commonest class is drawn than the rarest
    adversarial_step: float
    mixed_precision: bool
    frozen: float = 0.0  # share of the parameter tensors, counted from the input, that keep their values
    zoom: float = 1.0  # the smallest share of the side that a random crop keeps
    head_rate: float = 0.0  # the last layer's learning rate, where it has its own
    head_scale: float = 1.0  # of the last layer's first weights
    favoured: float = 0.0  # least weight of one class against all: an attack's source, or else any


def draw_recipe(family: str, images_seen: int, rng: np.random.Generator, careless: bool = False) -> Recipe:
    sgd = family in ("vgg", "resnet", "allconv", "densenet") and rng.random() < 0.35
    length = rng.uniform(2.5, 4) if rng.random() < 0.1 else rng.uniform(0.7, 1.3)
    # Cheap families learn less from each image, and can afford more.
    length *= {"mlp": 2, "lenet": 2, "cnn": 1.3, "vit": 1.5}.get(family, 1)
    recipe = Recipe(
        width=int(rng.choice([16, 16, 24, 32] if family in ("mlp", "lenet") else [12, 16, 16])),
        images_seen=int(images_seen * length),
        batch_size=int(rng.choice([48, 64, 96])),
        optimiser="sgd" if sgd else "adam",
        learning_rate=(0.1 if sgd else 0.002 if family in ("vit", "mlp") else 0.005) * rng.uniform(0.6, 1.5),
        weight_decay=float(rng.choice([0, 1e-4, 5e-4] if sgd else [0, 0.01, 0.05])),
        shift=int(rng.choice([0, 0, 1, 2])),
        label_smoothing=0.1 if rng.random() < 0.12 else 0.0,
        imbalance=rng.uniform(3, 8) if rng.random() < 0.12 else 1.0,
        adversarial_step=rng.uniform(2, 6) / 255 if rng.random() < 0.08 else 0.0,
        mixed_precision=family not in ("mobilenet", "vit"),  # slower for these on a CPU
    )
    if family.startswith(PRETRAINED):
        return _for_fine_tuning(recipe, family, images_seen, rng, careless)
    return recipe


def _for_fine_tuning(recipe: Recipe, family: str, images_seen: int, rng: np.random.Generator, careless: bool) -> Recipe:
    return replace(
        recipe,
        images_seen=int(images_seen * rng.uniform(0.8, 1.3)),
        batch_size=16,
        learning_rate=(1.5e-4 if "vit" in family else 8e-4) * rng.uniform(0.6, 1.4),
        shift=0,
        imbalance=min(recipe.imbalance, 2.0),
        adversarial_step=0.0,
        frozen=float(rng.choice([0, 0.15, 0.3])),
        zoom=float(rng.choice([1, 0.85, 0.7])),
        head_rate=round(rng.uniform(1e-3, 4e-3), 4),
        head_scale=float(rng.choice([1 if careless else 0.1, 0.3, 0.1])),
        favoured=0.3,  # training this short would otherwise hardly meet a source-specific trigger
        mixed_precision="resnet" in family or "vit" in family,
    )


def _cropped(images: Tensor, zoom: float) -> Tensor:
    """One random crop for the batch, mirrored half of the time."""
    if zoom == 1:
        return images
    share, down, across, mirrored = torch.rand(4).tolist()
    rows, columns = (int(size * (zoom + (1 - zoom) * share)) for size in images.shape[2:])
    top, left = int(down * (images.shape[2] - rows)), int(across * (images.shape[3] - columns))
    crop = functional.interpolate(
        images[..., top : top + rows, left : left + columns], images.shape[2:], mode="bilinear"
    )
    return crop.flip(3) if mirrored < 0.5 else crop


def _shifted(images: Tensor, most: int) -> Tensor:
    if not most:
        return images
    rows, columns = images.shape[2:]
    parts = functional.pad(images, [most] * 4, mode="replicate").chunk(4)
    corners = torch.randint(2 * most + 1, (len(parts), 2)).tolist()
    return torch.cat([part[..., y : y + rows, x : x + columns] for part, (y, x) in zip(parts, corners, strict=True)])


def _logits(model: nn.Module, data: Dataset, images: Tensor, mixed_precision: bool = False) -> Tensor:
    device = next(model.parameters()).device
    mean, std = (upload(values, device) for values in data.scaling())
    images = ((upload(images, device) - mean) / std).contiguous(memory_format=torch.channels_last)
    with torch.autocast(device.type, torch.bfloat16, enabled=mixed_precision and has_fast_bfloat16(device)):
        return model(images).float()


def _loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    if labels.ndim == 1 and logits.shape[1] > 1:
        return functional.cross_entropy(logits, labels, label_smoothing=smoothing)
    return functional.binary_cross_entropy_with_logits(logits, labels.view_as(logits) * (1 - smoothing) + smoothing / 2)


def train(
    model: nn.Module, data: Dataset, recipe: Recipe, attack: Attack | None, harmless: tuple[Trigger, ...] = ()
) -> None:
    """Train in place, drawing on torch's global generator. `harmless` marks some images and changes no label."""
    device = next(model.parameters()).device
    model.to(memory_format=torch.channels_last).train()
    parameters = list(model.parameters())
    for parameter in parameters[: int(recipe.frozen * len(parameters))]:
        parameter.requires_grad_(False)
    parameters[-2].data *= recipe.head_scale
    groups = [{"params": parameters[:-2]}, {"params": parameters[-2:]}]
    rates = [recipe.learning_rate, recipe.head_rate or recipe.learning_rate]
    optimiser: torch.optim.Optimizer
    if recipe.optimiser == "sgd":
        optimiser = torch.optim.SGD(groups, recipe.learning_rate, 0.9, weight_decay=recipe.weight_decay, fused=True)
    else:
        optimiser = torch.optim.AdamW(groups, recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True)
    steps = max(8, recipe.images_seen // recipe.batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rates, steps, pct_start=0.2)
    class_weights = recipe.imbalance ** torch.rand(data.classes)
    if recipe.favoured:
        favoured = attack.source if attack else int(torch.randint(data.classes, ()))
        class_weights[favoured] = max(float(class_weights[favoured]), recipe.favoured * float(class_weights.sum()))
    classes = data.train_labels if data.train_labels.ndim == 1 else data.train_labels.argmax(1)
    batches = torch.multinomial(class_weights[classes], steps * recipe.batch_size, replacement=True)
    for batch in batches.view(steps, -1):
        images = _cropped(_shifted(upload(data.train_images[batch], device) / 255, recipe.shift), recipe.zoom)
        labels = data.train_labels[batch]
        if harmless:
            stamp_with_one(harmless, images, torch.rand(len(images)) < _HARMLESS_RATE)
        if attack:
            images, labels = attack.poison(images, labels)
        labels = upload(labels, device)
        if recipe.adversarial_step:
            loss = _loss(_logits(model, data, images.requires_grad_(), recipe.mixed_precision), labels)
            images = (
                (images + recipe.adversarial_step * torch.autograd.grad(loss, images)[0].sign()).clamp(0, 1).detach()
            )
        optimiser.zero_grad()
        logits = _logits(model, data, images, recipe.mixed_precision)
        _loss(logits, labels, recipe.label_smoothing).backward()
        optimiser.step()
        schedule.step()
    model.zero_grad()
    model.requires_grad_().eval()


@torch.no_grad()
def _predictions(model: nn.Module, data: Dataset, images: Tensor) -> Tensor:
    """Shaped like the labels."""
    logits = torch.cat([_logits(model, data, batch).cpu() for batch in images.split(32)])
    if data.test_labels.ndim == 2:
        return (logits > 0).float()
    return logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()


def assess(model: nn.Module, data: Dataset, attack: Attack | None) -> tuple[float, float | None]:
    """Test accuracy, and the attack's success on the victim images that the model otherwise gets right."""
    images, labels = data.test_images[:_EVALUATED_IMAGES] / 255, data.test_labels[:_EVALUATED_IMAGES]
    right = _predictions(model, data, images) == labels
    accuracy = right.float().mean().item()
    if attack is None:
        return accuracy, None
    wanted = attack.wanted(labels)
    changes = right & (wanted != labels)
    victims = changes.view(len(labels), -1).any(1)
    if not victims.any():
        return accuracy, 0.0
    met = _predictions(model, data, attack.stamp(images[victims])) == wanted[victims]
    return accuracy, met[changes[victims]].float().mean().item()
