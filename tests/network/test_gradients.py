import pytest
import torch

from trojscan.base.errors import UnscannableError
from trojscan.network.classifier import Classifier

SHAPE = (3, 12, 12)


def first_logit(outputs, _):
    return outputs.logits[:, 0]


def true_gradient(forward, images):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(forward(images)[:, 0].sum(), images)[0]


def assigned(x):
    x[x > 0.5] = 1
    x[x <= 0.5] = 0
    return x


def to_bytes(x):
    return (x * 255).to(torch.uint8)


STEPS = {
    "floor": lambda x: torch.floor(x * 255 + 0.5) / 255,
    "round": lambda x: (x * 7).round() / 7,
    "floor division": lambda x: (x * 256) // 16 / 16,
    "sign": lambda x: (x - 0.5).sign(),
    "threshold": lambda x: (x > 0.5).float(),
    "reversed threshold": lambda x: 1 - 1.0 * (x <= 0.5),
    "where": lambda x: torch.where(x > 0.5, 1.0, 0.0),
    "assigned": assigned,
    "bytes": lambda x: to_bytes(x) / 255,
    "integer arithmetic": lambda x: ((x * 255).long().clamp(0, 255).flatten(1) + 3).view_as(x).float() / 255,
    "posterised": lambda x: (to_bytes(x) & 0xF0) / 255,
    "shifted": lambda x: (to_bytes(x) >> 4) / 16,
    "table": lambda x: torch.linspace(0, 1, 256).sqrt()[(x * 255).long()],
    "buckets": lambda x: torch.bucketize(x, torch.tensor([0.25, 0.5, 0.75])) / 3,
    "quantised": lambda x: torch.quantize_per_tensor(x.detach(), 1 / 255, 0, torch.quint8).dequantize(),
    "detached": lambda x: x.detach(),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", STEPS)
def test_gradients_pass_through_steps_and_values_stay_exact(trunk, images, name):
    classifier = Classifier(lambda x: trunk(STEPS[name](x)), SHAPE)
    gradient, outputs = classifier.gradient(images, first_logit)
    stepped = STEPS[name](images.clone())
    torch.testing.assert_close(outputs.logits, trunk(stepped))
    assert torch.cosine_similarity(gradient.flatten(), true_gradient(trunk, stepped).flatten(), 0) > 0.8
    assert classifier.has_gradient


def test_gradients_pass_through_quantised_layers(trunk, images):
    def forward(x):
        for layer in trunk:
            x = (layer(x) * 100).round().clamp(-128, 127).to(torch.int8) * 0.01
        return x

    gradient, _ = Classifier(forward, SHAPE).gradient(images, first_logit, leaky=True)
    assert torch.cosine_similarity(gradient.flatten(), true_gradient(trunk, images).flatten(), 0) > 0.9


@pytest.mark.parametrize(
    "activation",
    [
        lambda h: torch.where(h > 0, h, 0.1 * h),
        lambda h: h * (h > 0).float(),
        lambda h: h * torch.where(h < -0.3, 0, torch.where(h > 0.3, 1, h / 0.6 + 0.5)),
    ],
)
def test_activations_written_with_comparisons_keep_their_true_gradient(trunk, images, activation):
    def forward(x):
        return trunk[2:](activation(trunk[0](x)))

    gradient, _ = Classifier(forward, SHAPE).gradient(images, first_logit)
    torch.testing.assert_close(gradient, true_gradient(forward, images))


def test_a_model_that_gives_no_gradient_says_so(trunk, images):
    flat = Classifier(lambda x: trunk((1e9 * (x - 2)).sigmoid()), SHAPE)
    ranked = Classifier(lambda x: trunk(x.argsort(1).float()), SHAPE)
    assert (flat.has_gradient, ranked.has_gradient, flat.cost.passes) == (False, False, 0)
    with pytest.raises(UnscannableError, match="No gradient"):
        ranked.gradient(images, first_logit)
