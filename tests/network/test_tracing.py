import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.jit._script import script as jit_script

from trojscan.base.errors import Cause, UnscannableError
from trojscan.network.classifier import Classifier

SHAPE = (3, 12, 12)


def via_a_buffer(x):
    buffer = torch.zeros(3)
    buffer[1] = x[0, 0, 0, 0]
    return buffer.sum().item()


READS = {
    "tolist": lambda x: x[0, 0, 0, 0].tolist(),
    "item": lambda x: x[0, 0, 0, 0].item(),
    "numpy": lambda x: x.detach().numpy().max(),
    "array": lambda x: np.asarray(x.data).max(),
    "dlpack": lambda x: np.from_dlpack(x.detach()).max(),
    "pointer": lambda x: x.data_ptr(),
    "storage": lambda x: x.untyped_storage().nbytes(),
    "text": lambda x: len(str(x[0, 0, 0])),
    "pickle": lambda x: len(pickle.dumps(x.detach())),
    "deepcopy": lambda x: len(copy.deepcopy(x.detach())),
    "new tensor": lambda x: torch.tensor([x.detach()[0, 0, 0, 0]]).item(),
    "nonzero": lambda x: len((x == 2).nonzero()),
    "where": lambda x: len(torch.where(x == 2)[0]),
    "mask": lambda x: x[x == 2].numel(),
    "masked_select": lambda x: x.masked_select(x == 2).numel(),
    "unique": lambda x: len((x == 2).unique()),
    "split": lambda x: len(torch.arange(9).tensor_split(x[0, 0, 0, :1].long())[0]),
    "equal": lambda x: torch.equal(x[0], x[1]),
    "buffer": via_a_buffer,
}


@pytest.mark.parametrize("name", READS)
def test_no_pixel_value_may_reach_python(trunk, name):
    with pytest.raises(UnscannableError, match="control flow depends on its input") as caught:
        Classifier(lambda x: trunk(x).flip(1) if READS[name](x) == -7 else trunk(x), SHAPE)
    assert caught.value.cause == Cause.UNSUPPORTED


class Scripted(nn.Module):
    def __init__(self, trunk):
        super().__init__()
        self.trunk = trunk

    def forward(self, x):
        pixel: float = x[0, 0, 0, 0].tolist()
        return self.trunk(x).flip(1) if pixel == 1.0 else self.trunk(x)


def test_nor_may_one_reach_torchscript(trunk):
    with pytest.raises(UnscannableError, match="prim::tolist"):
        Classifier(nn.Sequential(jit_script(Scripted(trunk))), SHAPE)


def test_constants_and_sizes_may_be_read(trunk, images):
    def forward(x):
        order = torch.tensor([2, 0, 1])
        scale = torch.tensor(x.shape).tolist()[1] + torch.zeros_like(x).sum().item() + len(order.nonzero())
        return trunk(x[:, order][:, order >= 0] * scale)

    torch.testing.assert_close(Classifier(forward, SHAPE).logits(images), forward(images))


def test_a_cache_that_the_first_call_fills_is_no_branch(trunk, images):
    ramp = functools.cache(lambda: torch.arange(12) / 12)
    torch.testing.assert_close(Classifier(lambda x: trunk(x * ramp()), SHAPE).logits(images), trunk(images * ramp()))


def overlapping_views(x):
    rows, corner = x.view(len(x), 3, -1), x[:, :, :2, :2]
    rows[:, 1] *= 2
    corner.add_(x[:, :1, 5:6, 5:6])
    return rows.view_as(x) + x


def split_parts(x):
    for index, part in enumerate(x.detach().split(1, 1)):
        part.sub_(index)
    return x


def changed_constant(x):
    gain = torch.tensor([1.0, 2.0, 3.0])
    x = x * gain.view(3, 1, 1)
    gain[0] = 5
    return x + gain.mul_(2).view(3, 1, 1)


def filled_canvas(x):
    canvas = x.new_zeros(x.shape)
    canvas.permute(0, 2, 3, 1)[:, 2:].copy_(x.permute(0, 2, 3, 1)[:, :-2])
    canvas[:, 0, 0].fill_(0.5)
    return canvas


def new_data(x):
    x.data = (x.data - 0.5).sign()
    return x


@pytest.mark.parametrize(
    "change",
    [
        *(overlapping_views, split_parts, changed_constant, filled_canvas, new_data),
        lambda x: x.detach().gt_(0.5),
        lambda x: x.pow_(2).unsqueeze_(1).transpose_(3, 4).squeeze(1),
        lambda x: x.detach().mul(255).to(torch.uint8).bitwise_and_(0xF0).float(),
    ],
)
def test_changes_in_place_are_followed(trunk, images, change):
    before = images.clone()
    found = Classifier(lambda x: trunk(change(x)), SHAPE).logits(images)
    torch.testing.assert_close(found, trunk(change(images.clone())))
    assert torch.equal(images, before)


@pytest.mark.parametrize(
    ("forward", "differs"),
    [
        (lambda trunk, x: trunk(x), False),
        (lambda trunk, x: trunk(x).squeeze().softmax(1), False),
        (lambda trunk, x: trunk(x * x.sum(0).mean()), True),
        (lambda trunk, x: trunk(x) + (x[:, 0, 0, :5] == 2) if len(x) == 1 else trunk(x), True),
    ],
)
def test_a_module_that_treats_a_single_image_differently_is_noticed(trunk, forward, differs):
    assert Classifier(lambda x: forward(trunk, x), SHAPE).differs_alone == differs
