import json

import numpy as np
import pandas as pd
import pytest

from trojscan import TrojscanError
from trojscan.detector import fitting
from trojscan.detector.detector import Detector
from trojscan.detector.metrics import auc
from trojscan.detector.table import Column, FeatureTable
from trojscan.detector.trees import boost
from trojscan.methods.table import choose_methods

SETTINGS = choose_methods("topology", {"topology.sampling": "grid"})


def table(models, signal, seed):
    """Five features of a thousand tell the labels."""
    labels, names = np.arange(models) % 2, [f"topology.at_{index}" for index in range(1000)]
    values = np.random.default_rng(seed).normal(size=(models, len(names)))
    values[:, :5] += signal * labels[:, None]
    keys = [f"{seed}-{index:04}" for index in range(models)]
    facts = pd.DataFrame({"record": range(models), "label": labels, "sha256": keys, "content_key": keys})
    facts = facts.assign(network=0, networks=1, condition="any", unaided="any", architecture="a")
    return FeatureTable(facts, pd.DataFrame(values, columns=names), {of: Column("topology", "", of) for of in names})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    fitting.fit(table(60, 3, 0), SETTINGS).save(str(path := tmp_path_factory.mktemp("trees") / "detector.json"))
    return path


def test_a_saved_detector_finds_the_few_features_that_tell(saved):
    unseen = table(400, 3, 1)
    judged, labels = Detector.load(str(saved)).judge(unseen, 0.05), unseen.facts.label.to_numpy()
    assert ((judged.score > 0) == labels).mean() > 0.95
    assert (judged.score > judged.threshold)[labels == 0].mean() < 0.12
    assert judged.can_clear.all()


def test_a_model_without_those_features_gets_no_score(saved):
    other = table(2, 3, 1)
    other.values.iloc[0] = np.nan
    assert Detector.load(str(saved)).judge(other, 0.05).score.isna().tolist() == [True, False]


def test_damaged_trees_are_refused(saved, tmp_path):
    data = json.loads(saved.read_text())
    data["trees"]["any"]["above"].pop()
    (tmp_path / "damaged.json").write_text(json.dumps(data))
    with pytest.raises(TrojscanError, match="not a trojscan detector"):
        Detector.load(str(tmp_path / "damaged.json"))


def test_noise_is_not_learned_out_of_fold():
    models = table(40, 0, 0)
    scores = fitting.judge_out_of_fold(models, SETTINGS, 0.05).sort_index().score.to_numpy()
    assert auc(scores, models.facts.label.to_numpy()) < 0.75


def test_features_that_never_vary_give_no_evidence():
    values = pd.DataFrame({"a.b": np.zeros(20), "a.c": np.nan})
    assert np.isnan(boost(values, np.arange(20) % 2).score(values)).all()
