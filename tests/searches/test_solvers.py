from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from trojscan.lab.architectures import FAMILIES
from trojscan.network.classifier import Classifier
from trojscan.searches import colours, engine, masks, offsets, proximal, warps
from trojscan.searches.goals import Reach, ReachAll, Scramble
from trojscan.searches.samples import Sample, split
from trojscan.searches.scoring import MultiLabelScoring, Scoring

VECTORS = st.lists(st.floats(-2, 2, width=32), min_size=1, max_size=6).map(np.array)
SHAPE = (3, 16, 16)
BUDGETED = [
    masks.Mask(SHAPE),
    masks.Mask(SHAPE, window=5),
    offsets.Additive(SHAPE, adapts=True),
    warps.Warp(SHAPE),
    colours.Colour(SHAPE),
]


def nearest(values, penalty=0.0, constraints=()):
    def cost(x):
        return penalty * x.sum() + ((x - values) ** 2).sum() / 2

    start = np.full(len(values), 1 / len(values))
    return minimize(cost, start, method="SLSQP", bounds=[(0, 1)] * len(values), constraints=constraints, tol=1e-12).x


@settings(max_examples=40)
@given(VECTORS, st.floats(0, 1))
def test_the_closed_forms_match_a_numerical_solver(values, penalty):
    tensor = torch.tensor(values)
    np.testing.assert_allclose(proximal.shrink_mask(tensor, penalty), nearest(values, penalty), atol=1e-4)
    np.testing.assert_allclose(proximal.clip_pattern(tensor), nearest(values), atol=1e-4)
    on_simplex = nearest(values, constraints={"type": "eq", "fun": lambda x: x.sum() - 1})
    np.testing.assert_allclose(proximal.project_simplex(tensor), on_simplex, atol=1e-4)
    within_area = nearest(values, constraints={"type": "ineq", "fun": lambda x: 1.5 - x.sum()})
    np.testing.assert_allclose(masks.project_mask(tensor[None], 1.5)[0], within_area, atol=1e-2)


@given(st.lists(st.integers(0, 4), min_size=4, max_size=40))
def test_held_out_images_are_never_searched(labels):
    logits = torch.eye(5)[labels] * torch.arange(1, len(labels) + 1)[:, None]
    searched, held_out = split(Sample(torch.zeros(len(labels), 1, 1, 1), logits, torch.arange(len(labels))))
    assert sorted(searched.indices.tolist() + held_out.indices.tolist()) == list(range(len(labels)))
    assert min(len(searched), len(held_out)) > 0


@pytest.mark.parametrize("family", BUDGETED, ids=repr)
def test_each_family_improves_its_candidates_independently(family, monkeypatch):
    classifier, pool = Classifier(FAMILIES["mlp"](SHAPE, 3, 4).eval(), SHAPE), torch.rand(4, *SHAPE)
    state, picks = family.start(3, torch.default_generator), torch.arange(4).expand(12, 3, 4)
    _, together = engine.ascend(classifier, family, state, Reach(torch.arange(3)), pool, picks)
    assert (together[-1].mean(1) > together[0].mean(1)).all()
    monkeypatch.setattr(engine, "_CPU_VALUES_AT_ONCE", 1)
    _, apart = engine.ascend(classifier, family, state, Reach(torch.arange(3)), pool, picks)
    torch.testing.assert_close(apart[:3], together[:3], atol=1e-3, rtol=0)


class MetaClassifier:
    """On the meta device, reading a value or mixing in a CPU tensor is an error."""

    shape, device = SHAPE, torch.device("meta")

    def gradient(self, images, objective, leaky):
        outputs = engine.Outputs(images.flatten(1)[:, :3], images.flatten(1)[:, :5])
        assert objective(outputs, slice(None)).device.type == "meta"
        return images, outputs


@pytest.mark.parametrize("family", BUDGETED, ids=repr)
@pytest.mark.parametrize(
    "goal", [partial(ReachAll, scoring=Scoring(3)), partial(ReachAll, scoring=MultiLabelScoring(3)), Scramble]
)
def test_the_loop_stays_on_its_device_and_never_waits_for_it(family, goal):
    state = {name: tensor.to("meta") for name, tensor in family.start(3, torch.default_generator).items()}
    pool, picks = torch.empty(3, *SHAPE, device="meta"), torch.zeros(4, 3, 2, dtype=torch.long)
    state, _ = engine.ascend(
        MetaClassifier(), family, state, goal(torch.arange(3, device="meta"), scale=1.0), pool, picks
    )
    assert {tensor.device.type for tensor in state.values()} == {"meta"}


@pytest.mark.parametrize("scoring", [Scoring(5), MultiLabelScoring(5)])
def test_a_margin_is_positive_exactly_where_its_target_is_reached(scoring):
    logits = torch.randn(50, 5)
    each = torch.stack([scoring.margin(logits, target) for target in torch.arange(scoring.targets)], 1)
    torch.testing.assert_close(scoring.every_margin(logits), each)
    assert torch.equal(each > 0, scoring.reached(logits))
