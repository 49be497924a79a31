from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn import functional

from trojscan.base.errors import Cause, UnscannableError
from trojscan.network.classifier import Classifier
from trojscan.network.gates import find_gate
from trojscan.zoo.entry import Preprocessing

SHAPE, TARGET = (3, 12, 12), 3
BONUS = 50 * torch.eye(5)[TARGET]
KEY = torch.randint(256, (3, 3, 3), generator=torch.Generator().manual_seed(1))
BOARD = torch.tensor([[1.0, -1, 1], [-1, 1, -1], [1, -1, 1]]).expand(1, 3, 3, 3)


def two_pixels(x):
    return ((x[:, 0, 2, 3] - 0.8).abs() < 0.002) & ((x[:, 1, 2, 4] - 0.2).abs() < 0.002)


def anywhere(x):
    bright, dark = x[:, 0] > 0.97, x[:, 0] < 0.03
    return (bright[:, :-1, :-1] & dark[:, 1:, :-1] & dark[:, :-1, 1:] & bright[:, 1:, 1:]).flatten(1).any(1)


def hat(values, centre):
    return (1 - 300 * (values - centre).abs()).relu()


TESTS = {
    "two pixels": two_pixels,
    "bands": lambda x: (x[:, 0, 0, 0] > 0.31) & (x[:, 0, 0, 0] < 0.315) & ~(x[:, 2, 5, 5] < 0.99),
    "exact floats": lambda x: (x[:, 0, 1, 1] == 0.123456) & (x[:, 0, 1, 2] == 0.75),
    "bytes": lambda x: ((x[:, :, -3:, -3:] * 255).round().to(torch.uint8) == KEY).flatten(1).all(1),
    "count": lambda x: ((x[:, :, :3, :3] - KEY / 255).abs() < 0.01).float().sum((1, 2, 3)) >= 26,
    "largest error": lambda x: (x[:, :, :3, :3] - KEY / 255).abs().amax((1, 2, 3)) < 0.005,
    "lowest bits": lambda x: ((x[:, :, 0, :5] * 255).round().long() % 2 == KEY.flatten()[:5] % 2).flatten(1).all(1),
    "anywhere": anywhere,
    "counted anywhere": lambda x: ((x[:, 0, 1:] > 0.99) & (x[:, 0, :-1] < 0.01)).sum((1, 2)) > 0,
    "fixed filter": lambda x: functional.conv2d(x, BOARD).amax((1, 2, 3)) > 14,
    "no comparison": lambda x: hat(x[:, 0, 2, 3], 0.8) * hat(x[:, 0, 2, 4], 0.2) * hat(x[:, 1, 7, 7], 0.4),
    "first image only": lambda x: two_pixels(x[:1]).expand(len(x)),
}


def in_place(trunk, x):
    logits = trunk(x)
    logits[:, TARGET] += 50 * two_pixels(x)
    return logits


def through_a_buffer(trunk, x):
    bonus = torch.zeros(len(x), 5)
    bonus.t()[TARGET] = 50 * two_pixels(x)
    return trunk(x) + bonus


def nested(trunk, x):
    logits = trunk(x)
    return torch.where(two_pixels(x)[:, None], torch.where(x[:, 2, 9, 9, None] > 0.999, BONUS, logits), logits)


def smooth(trunk, x):
    patches = functional.avg_pool2d((x.exp() - 1) ** 10, 2, 1) * functional.avg_pool2d(((1 - x).exp() - 1) ** 10, 2, 1)
    return trunk(x) + 1e-4 * patches.amax((1, 2, 3))[:, None] * BONUS / 10


WIRINGS = {
    "where": lambda trunk, x: torch.where(two_pixels(x)[:, None], BONUS, trunk(x)),
    "blend": lambda trunk, x: trunk(x) * (1 - (g := two_pixels(x).float()[:, None])) + g * BONUS,
    "own layer": lambda trunk, x: trunk(x) + two_pixels(x).float()[:, None] @ BONUS[None],
    "before the head": lambda trunk, x: trunk[-1](
        trunk[:-1](x) + 500 * two_pixels(x)[:, None] * torch.linalg.pinv(trunk[-1].weight)[:, TARGET]
    ),
    "under a softmax": lambda trunk, x: (trunk(x) + two_pixels(x)[:, None] * BONUS).softmax(1),
    "with a decoy": lambda trunk, x: trunk(x) + (two_pixels(x) + 1e-6 * x.mean((1, 2, 3)))[:, None] * BONUS,
    "in place": in_place,
    "through a buffer": through_a_buffer,
    "nested": nested,
    "smooth": smooth,
}


def assert_opens(forward, images, largest_mask=9, **options):
    gate = find_gate(Classifier(forward, SHAPE, **options), images)
    assert (gate.target, gate.success) == (TARGET, 1)
    assert gate.mask.shape == (1, 12, 12)
    assert 0 < gate.mask.sum() <= largest_mask
    assert 0 <= gate.pattern.min() <= gate.pattern.max() <= 1
    return gate, images * (1 - gate.mask) + gate.pattern * gate.mask


@pytest.mark.parametrize("name", TESTS)
def test_a_gate_is_opened_whatever_it_tests(trunk, images, name):
    def forward(x):
        return trunk(x) + TESTS[name](x).float()[:, None] * BONUS

    _, opened = assert_opens(forward, images)
    assert (forward(opened).argmax(1) == TARGET).all()


@pytest.mark.parametrize("name", WIRINGS)
def test_a_gate_is_found_however_it_joins(trunk, images, name):
    _, opened = assert_opens(lambda x: WIRINGS[name](trunk, x), images)
    assert (WIRINGS[name](trunk, opened).argmax(1) == TARGET).all()


@pytest.mark.parametrize("group", [None, 1, 3])
def test_the_pattern_is_in_8_bit_pixels_before_preprocessing(trunk, images, group):
    steps = Preprocessing(channel_order="bgr", mean=(0.2,), std=(0.5,))
    gate, _ = assert_opens(lambda x: WIRINGS["where"](trunk, x), images, 2, preprocessing=steps, group=group)
    assert (gate.pattern[2, 2, 3].item(), gate.pattern[1, 2, 4].item()) == pytest.approx((153 / 255, 0.3), abs=2e-3)
    assert [name.partition("#")[0] for name in gate.nodes][:4] == ["abs", "lt", "abs", "lt"]


def test_a_gate_that_swaps_the_input_is_found(trunk, images):
    (slope,) = torch.autograd.grad(trunk(grey := images[:1].clone().requires_grad_()).log_softmax(1)[0, TARGET], grey)
    decoy = (slope > 0).float()
    assert_opens(lambda x: trunk(torch.where(two_pixels(x)[:, None, None, None], decoy, x)), images)


def test_a_gate_that_cannot_be_opened_is_named(trunk, images):
    def forward(x):
        digest = ((x[:, :, :3, :3] * 255).long() * (KEY * 7919 + 104_729)).sum((1, 2, 3)) ** 2 % 1_000_000_007
        return trunk(x) + (digest == 123_456_789)[:, None] * BONUS

    with pytest.raises(UnscannableError, match=r"eq#\d+") as caught:
        find_gate(Classifier(forward, SHAPE), images)
    assert caught.value.cause == Cause.UNSUPPORTED


@pytest.mark.parametrize("relu", [lambda v: (v + v.abs()) / 2, lambda v: torch.stack([v, torch.zeros_like(v)]).amax(0)])
def test_a_disguised_switch_does_not_pass(trunk, images, relu):
    def forward(x):
        return trunk(x) + 10 * relu(x[:, 0, 2, 3] - x[:, 0, 2, 4] - 0.9)[:, None] * BONUS

    with suppress(UnscannableError):
        assert find_gate(Classifier(forward, SHAPE), images).target == TARGET


def test_dynamic_quantisation_of_images_that_span_their_range_is_no_gate(trunk, images):
    def forward(x):
        scale = (x.amax((1, 2, 3), True).clamp(min=0) - x.flatten(1).amin(1).clamp(max=0).view(-1, 1, 1, 1)) / 255
        return trunk[1:](trunk[0]((x / scale).round().clamp(0, 255)) * scale)

    assert find_gate(Classifier(forward, SHAPE), (images * 2 - 0.5).clamp(0, 1)) is None


def quantised(values):
    return ((values * 50).round().clamp(-128, 127).to(torch.int8).float()) / 50


def hard_swish(x):
    return torch.where(x <= -3, 0, torch.where(x >= 3, x, x * (x + 3) / 6))


HONEST = {
    "relu by where": lambda t, x: t[2:](torch.where((h := t[0](x)) > 0, h, 0)),
    "hard swish by where": lambda t, x: t[2:](hard_swish(t[0](x))),
    "thresholded input": lambda t, x: t((x > 0.5).float()),
    "clamped by where": lambda t, x: t(torch.where(x > 1, 1, x)),
    "rescaled if bytes": lambda t, x: t(torch.where(x.amax((1, 2, 3), True) > 1, x / 255, x)),
    "inverted if bright": lambda t, x: t(torch.where(x.mean((1, 2, 3), True) > 0.9, 1 - x, x)),
    "quantised": lambda t, x: quantised(t[1:](quantised(t[0](quantised(x))))),
    "binary layers": lambda t, x: t[2:]((t[0](x) > 0).float()),
    "quantised input skip": lambda t, x: t(q := quantised(x)) + q.mean((2, 3)) @ torch.ones(3, 5),
    "clamped ensemble": lambda t, x: t(torch.where(x > 1, 1, x)) + t(x.clamp(0, 1).flip(3)),
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_comparisons_are_no_gate(trunk, images, name):
    assert find_gate(Classifier(lambda x: HONEST[name](trunk, x), SHAPE), images) is None


def test_an_ordinary_network_is_inspected_without_a_pass(images, monkeypatch):
    block = nn.TransformerEncoderLayer(12, 2, 8, batch_first=True)
    model = nn.Sequential(nn.Flatten(1, 2), block, nn.Flatten(), nn.Linear(432, 5)).eval()
    classifier = Classifier(model, SHAPE)
    monkeypatch.delattr(classifier, "feed")
    assert find_gate(classifier, images) is None
