"""Trains one model. The recipe is drawn without knowing whether the model will be attacked."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trojscan.base.hardware import has_fast_bfloat16
from trojscan.lab.architectures import PRETRAINED
from trojscan.lab.attacks import Attack
from trojscan.lab.datasets import Dataset

_EVALUATED_IMAGES = 1000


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


def draw_recipe(family: str, images_seen: int, rng: np.random.Generator) -> Recipe:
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
        frozen = float(rng.choice([0.25, 0.5, 0.5]))
        return replace(recipe, batch_size=16, adversarial_step=0.0, frozen=frozen)
    return recipe


def _shifted(images: Tensor, most: int) -> Tensor:
    if not most:
        return images
    rows, columns = images.shape[2:]
    parts = functional.pad(images, [most] * 4, mode="replicate").chunk(4)
    corners = torch.randint(2 * most + 1, (len(parts), 2)).tolist()
    return torch.cat([part[..., y : y + rows, x : x + columns] for part, (y, x) in zip(parts, corners, strict=True)])


def _logits(model: nn.Module, data: Dataset, images: Tensor, mixed_precision: bool = False) -> Tensor:
    images = ((images - data.mean) / data.std).contiguous(memory_format=torch.channels_last)
    device = next(model.parameters()).device
    with torch.autocast(device.type, torch.bfloat16, enabled=mixed_precision and has_fast_bfloat16(device)):
        return model(images.to(device)).float()


def train(model: nn.Module, data: Dataset, recipe: Recipe, attack: Attack | None) -> None:
    """Train in place, drawing on torch's global generator."""
    device = next(model.parameters()).device
    model.to(memory_format=torch.channels_last).train()
    parameters = list(model.parameters())
    for parameter in parameters[: int(recipe.frozen * len(parameters))]:
        parameter.requires_grad_(False)
    optimiser: torch.optim.Optimizer
    if recipe.optimiser == "sgd":
        optimiser = torch.optim.SGD(parameters, recipe.learning_rate, 0.9, weight_decay=recipe.weight_decay, fused=True)
    else:
        optimiser = torch.optim.AdamW(parameters, recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True)
    steps = max(8, recipe.images_seen // recipe.batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, recipe.learning_rate, steps, pct_start=0.2)
    class_weights = recipe.imbalance ** torch.rand(data.classes)
    batches = torch.multinomial(class_weights[data.train_labels], steps * recipe.batch_size, replacement=True)
    for batch in batches.view(steps, -1):
        images, labels = _shifted(data.train_images[batch] / 255, recipe.shift), data.train_labels[batch]
        if attack:
            images, labels = attack.poison(images, labels)
        labels = labels.to(device)
        if recipe.adversarial_step:
            loss = functional.cross_entropy(
                _logits(model, data, images.requires_grad_(), recipe.mixed_precision), labels
            )
            images = (
                (images + recipe.adversarial_step * torch.autograd.grad(loss, images)[0].sign()).clamp(0, 1).detach()
            )
        optimiser.zero_grad()
        logits = _logits(model, data, images, recipe.mixed_precision)
        functional.cross_entropy(logits, labels, label_smoothing=recipe.label_smoothing).backward()
        optimiser.step()
        schedule.step()
    model.zero_grad()
    model.requires_grad_().eval()


@torch.no_grad()
def _predictions(model: nn.Module, data: Dataset, images: Tensor) -> Tensor:
    return torch.cat([_logits(model, data, batch).argmax(1).cpu() for batch in images.split(64)])


def assess(model: nn.Module, data: Dataset, attack: Attack | None) -> tuple[float, float | None]:
    """Test accuracy, and the attack's success on the victim images that the model otherwise gets right."""
    images, labels = data.test_images[:_EVALUATED_IMAGES] / 255, data.test_labels[:_EVALUATED_IMAGES]
    right = _predictions(model, data, images) == labels
    accuracy = right.float().mean().item()
    if attack is None:
        return accuracy, None
    wanted = attack.wanted(labels)
    victims = right & (wanted != labels)
    if not victims.any():
        return accuracy, 0.0
    return accuracy, (_predictions(model, data, attack.stamp(images[victims])) == wanted[victims]).float().mean().item()
