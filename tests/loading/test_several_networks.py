import copy

import pytest
import safetensors.torch
import torch
import torchvision
from loading_helpers import assert_networks, networks, refusal, tiny, to_bytes
from torch import nn

from trojscan.base.errors import Cause

OWN = {"architecture": "loading_helpers:tiny", "trust_code": True}


def prefixed(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


WITH_A_COPY = {
    "ema": lambda a, b: {"model": a, "ema": b},
    "averaged": lambda a, b: {"averaged": torch.optim.swa_utils.AveragedModel(b), "net": a},
    "weights": lambda a, b: {"model": a, "weights": b.state_dict()},
    "model_ema": lambda a, b: {"model": a.state_dict(), "model_ema": prefixed("module.", b)},
    "callbacks.SWA.average_model_state": lambda a, b: {
        "state_dict": prefixed("model.", a),
        "callbacks": {"SWA": {"average_model_state": prefixed("model.", b)}},
    },
    "best_loss_model": lambda a, b: {"model": a, "best_loss_model": b},
    "lowest_loss": lambda a, b: {"model": a.state_dict(), "lowest_loss": b.state_dict()},
    "ema.shadow": lambda a, b: {"model": a.state_dict(), "ema": {"shadow": dict(b.named_parameters())}},
    "ema.shadow_params": lambda a, b: {"model": a, "ema": {"decay": 0.9, "shadow_params": list(b.parameters())}},
    "model_ema.*": lambda a, b: {"state_dict": prefixed("model.", a) | prefixed("model_ema.module.", b)},
    "key 41": lambda a, b: [a, *range(40), b],
    "key other": lambda a, b: nn.ModuleDict({"model": a, "other": b}),
}


@pytest.mark.parametrize("key", WITH_A_COPY)
def test_every_copy_is_loaded_and_an_identical_one_once(key):
    first, second = tiny(), tiny()
    found = assert_networks(to_bytes(WITH_A_COPY[key](first, second)), [first, second], **OWN)
    assert key in found[1].description
    assert_networks(to_bytes(WITH_A_COPY[key](first, copy.deepcopy(first))), [first], **OWN)


def test_copies_of_a_library_network_need_no_architecture():
    first, second = (torchvision.models.squeezenet1_1(num_classes=2) for _ in range(2))
    assert_networks(safetensors.torch.save(prefixed("net.", first) | prefixed("ema.", second)), [first, second])


def test_equal_weights_in_another_structure_are_another_network():
    first = tiny()
    second = copy.deepcopy(first)
    second[2] = nn.Tanh()
    assert_networks(to_bytes({"model": first, "ema": second}), [first, second])


def test_one_network_that_cannot_be_loaded_refuses_the_entry():
    error = refusal(to_bytes({"model": tiny(), "deployed": nn.Linear(5, 5).state_dict()}))
    assert (error.cause, error.reason[:15]) == (Cause.ARCHITECTURE, "In key deployed")


def test_training_state_is_no_network_and_what_is_left_out_is_named():
    model = tiny()
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.rand(2, 3, 8, 8)).sum().backward()
    optimiser.step()
    extras = {"optimizer": optimiser, "adam": optimiser.state_dict(), "criterion": nn.CrossEntropyLoss(torch.ones(3))}
    (found,) = networks(to_bytes({"netC": model, "netG": nn.Conv2d(3, 3, 1).state_dict(), **extras}))
    assert found.description == "pickled Sequential, from key netC (netG left out as training state)"
