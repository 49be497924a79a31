import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score

from trojscan import TrojscanError
from trojscan.base.settings import EFFORTS, Settings
from trojscan.detector import fitting, metrics
from trojscan.detector.builtin import builtin_detector
from trojscan.detector.model import Detector, threshold_for
from trojscan.methods import METHODS, select

SETTINGS = Settings(select("head,topology"))


def table(models, topology_signal=0.0, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(models) % 2
    features = {
        f"topology.h{index}": rng.normal(size=models) + (index == 0) * topology_signal * labels for index in range(16)
    }
    expert = builtin_detector(SETTINGS).fusions["examples/standard"].experts["head"]["row"]
    for name, centre, scale in zip(expert.features, expert.centres, expert.scales, strict=True):
        features[name] = centre + scale * (rng.normal(size=models) + 0.6 * (labels - 0.5))
    names = [f"{seed}-{index:04}" for index in range(models)]
    return pd.DataFrame(features).assign(
        label=labels, sha256=names, content_key=names, condition="examples/standard", architecture="a"
    )


def quality(detector, models):
    return metrics.figures(detector.judge(models, 0.05).assign(label=models.label))


@pytest.mark.parametrize("effort", EFFORTS)
@pytest.mark.parametrize("name", [name for name in METHODS if name != "ulp"])
def test_the_built_in_detector_covers_each_method_and_is_monotone(name, effort):
    detector = builtin_detector(Settings(select(name), effort))
    assert {f"examples/{effort}", f"synthetic/{effort}"} <= set(detector.fusions)
    for fusion in detector.fusions.values():
        assert len(fusion.clean_scores) >= 30
        assert min(fusion.weights.values()) >= 0
        assert not METHODS[name].directed or all(min(expert.weights) >= 0 for expert in fusion.experts[name].values())


@pytest.mark.parametrize("rate", [0.2, 0.05, 0.01])
def test_a_threshold_keeps_its_false_alarm_rate(rate):
    rng = np.random.default_rng(0)
    exceeded = [np.exp(-threshold_for(list(rng.exponential(size=60)), rate)) for _ in range(400)]
    assert np.mean(exceeded) == pytest.approx(rate, rel=0.25)


@pytest.mark.parametrize("seed", range(5))
def test_twenty_labels_do_no_harm(seed):
    unseen = table(600, seed=99)
    fitted, built_in = (
        quality(fitting.fit(table(20, seed=seed), SETTINGS), unseen),
        quality(builtin_detector(SETTINGS), unseen),
    )
    assert fitted["auc"] > built_in["auc"] - 0.02
    assert fitted["cross_entropy"] < built_in["cross_entropy"] + 0.02


def test_labels_teach_what_the_built_in_detector_cannot_see(tmp_path):
    fitting.fit(table(80, topology_signal=4), SETTINGS).save(str(tmp_path / "detector.json"))
    found = quality(Detector.load(str(tmp_path / "detector.json")), table(600, topology_signal=4, seed=1))
    assert found["auc"] > 0.95
    assert found["false_alarms"] < 0.12


def test_out_of_fold_judgement_cannot_memorise_copies_or_depend_on_order():
    models = table(40)
    models["label"] = np.random.default_rng(1).permutation(models.label)
    copies = pd.concat([models] * 4, ignore_index=True)
    judged = fitting.judge_out_of_fold(copies, SETTINGS, 0.05).sort_index()
    assert metrics.auc(judged.score.to_numpy(), copies.label.to_numpy()) < 0.75
    pd.testing.assert_frame_equal(fitting.judge_out_of_fold(copies[::-1], SETTINGS, 0.05).sort_index(), judged)


def test_a_detector_is_refused_for_other_features():
    detector = builtin_detector(SETTINGS)
    for settings, complaint in [
        (replace(SETTINGS, effort="quick"), "--effort standard"),
        (Settings(select("head")), "the method topology"),
        (Settings(select("head,topology", {"topology.neurons": 9})), "other options"),
    ]:
        with pytest.raises(TrojscanError, match=complaint):
            detector.check(settings)
    with pytest.raises(TrojscanError, match="version 0 of head"):
        replace(detector, versions={"head": 0, "topology": 1}).check(SETTINGS)


@pytest.mark.parametrize("change", [{"format_version": 99}, {"fusions": {}}, {"effort": "x"}, {"versions": None}])
def test_a_damaged_or_newer_file_is_refused(tmp_path, change):
    builtin_detector(SETTINGS).save(str(path := tmp_path / "detector.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(TrojscanError, match=r"format version 99|not a trojscan detector"):
        Detector.load(str(path))


@given(st.lists(st.sampled_from([0.01, 0.3, 0.5, 0.8, 0.99]), min_size=2, max_size=30))
def test_figures_agree_with_scikit_learn(probabilities):
    labels = np.arange(len(probabilities)) % 2
    found = metrics.figures(
        pd.DataFrame({"label": labels, "probability": probabilities, "score": probabilities, "flagged": False})
    )
    expected = [score(labels, probabilities) for score in (roc_auc_score, log_loss, brier_score_loss)]
    assert [found["auc"], found["cross_entropy"], found["brier"]] == pytest.approx(expected)


def test_the_driver_imports_neither_torch_nor_ray():
    code = "import sys, trojscan.jobs.stored_runs, trojscan.topology; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(("wide", "quoted"), [(2, "mask"), (-1, "pair_patch")])
def test_a_convincing_wide_finding_is_quoted_before_a_stronger_pair(wide, quoted):
    fusion = builtin_detector(Settings(select("inversion"))).fusions["examples/standard"]
    features = {}
    for group, deviations in (("mask", wide), ("pair_patch", 5)):
        expert = fusion.experts["inversion"][group]
        features |= dict(
            zip(expert.features, np.add(expert.centres, deviations * np.array(expert.scales)), strict=True)
        )
    assert fusion.judge(pd.DataFrame([features]), 0.05).group[0] == quoted
