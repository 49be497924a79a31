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
from trojscan.detector import fitting, metrics
from trojscan.detector.builtin import builtin_detector
from trojscan.detector.detector import Detector
from trojscan.detector.fusion import threshold_for
from trojscan.detector.judging import worst_networks
from trojscan.detector.table import Column, FeatureTable
from trojscan.methods.table import METHODS, choose_methods

SETTINGS = choose_methods("head,topology")
CONDITION = "small, classes, examples/4 classes or more/standard"


def table(models, topology_signal=0.0, seed=0, noise_features=16):
    rng = np.random.default_rng(seed)
    labels = np.arange(models) % 2
    features = {
        f"topology.h{index}": rng.normal(size=models) + (index == 0) * topology_signal * labels
        for index in range(noise_features)
    }
    columns = {name: Column("topology", "", name) for name in features}
    expert = builtin_detector(SETTINGS, [CONDITION]).fusions[CONDITION].experts["head"]["row"]
    for name, centre, scale in zip(expert.features, expert.centres, expert.scales, strict=True):
        features[name] = centre + scale * (rng.normal(size=models) + 0.6 * (labels - 0.5))
        columns[name] = Column("head", "row", name)
    names = [f"{seed}-{index:04}" for index in range(models)]
    facts = pd.DataFrame({"record": range(models), "label": labels, "sha256": names, "content_key": names})
    facts = facts.assign(network=0, networks=1, condition=CONDITION, unaided=CONDITION, architecture="a")
    return FeatureTable(facts, pd.DataFrame(features), columns)


def quality(detector, models):
    return metrics.figures(worst_networks(models, detector.judge(models, 0.05)))


@pytest.mark.parametrize("name", [name for name in METHODS if name != "ulp"])
def test_the_built_in_detector_covers_each_method_and_is_monotone(name):
    detector = builtin_detector(choose_methods(name))
    assert CONDITION in detector.fusions
    for fusion in detector.fusions.values():
        assert len(fusion.clean_scores) >= 10
        assert min(fusion.weights.values()) >= 0
        assert not METHODS[name].directed or all(min(expert.weights) >= 0 for expert in fusion.experts[name].values())


@pytest.mark.parametrize("rate", [0.2, 0.05, 0.01])
def test_a_threshold_keeps_its_false_alarm_rate(rate):
    rng = np.random.default_rng(0)
    exceeded = [np.exp(-threshold_for(list(rng.exponential(size=60)), rate)) for _ in range(400)]
    assert np.mean(exceeded) == pytest.approx(rate, rel=0.25)


@pytest.mark.parametrize("methods", ["inversion", "inversion,margin"])
def test_a_quick_scan_flags_nothing_that_a_standard_one_would_clear(methods):
    fusions = builtin_detector(choose_methods(methods)).fusions

    def least_flagged_odds(fusion):
        needed = threshold_for(fusion.clean_scores, 0.05) - fusion.bias
        return {name: needed / weight for name, weight in fusion.weights.items()}

    quick = [condition for condition in fusions if condition.endswith("/quick")]
    assert quick
    for condition in quick:
        standard = fusions[condition.replace("/quick", "/standard")]
        assert least_flagged_odds(fusions[condition]) == pytest.approx(least_flagged_odds(standard), abs=1e-3)


def test_a_row_without_features_or_of_an_unknown_kind_has_no_score():
    models = table(3)
    models.values.iloc[0] = np.nan
    models.facts.loc[1, ["condition", "unaided"]] = "huge/standard"
    assert builtin_detector(SETTINGS).judge(models, 0.05).score.isna().tolist() == [True, True, False]


def test_the_networks_of_one_entry_share_its_false_alarm_rate_and_the_worst_decides():
    models = table(3)
    models.facts[["record", "network", "networks"]] = [[0, 0, 1], [1, 0, 2], [1, 1, 2]]
    scored = builtin_detector(SETTINGS).judge(models, 0.2)
    assert scored.threshold[1] == builtin_detector(SETTINGS).judge(table(1), 0.1).threshold[0] > scored.threshold[0]
    assert worst_networks(models, scored).score[1] == scored.score[1:].max()


@pytest.mark.parametrize("seed", range(3))
def test_twenty_labels_do_no_harm(seed):
    unseen = table(600, seed=99)
    fitted, built_in = (
        quality(of, unseen) for of in (fitting.fit(table(20, seed=seed), SETTINGS), builtin_detector(SETTINGS))
    )
    assert fitted["auc"] > built_in["auc"] - 0.02
    assert fitted["cross_entropy"] < built_in["cross_entropy"] + 0.02


def test_labels_teach_what_the_built_in_detector_cannot_see(tmp_path):
    fitting.fit(table(80, topology_signal=4), SETTINGS).save(str(tmp_path / "detector.json"))
    found = quality(Detector.load(str(tmp_path / "detector.json")), table(600, topology_signal=4, seed=1))
    assert found["auc"] > 0.95
    assert found["false_alarms"] < 0.12


def test_out_of_fold_judgement_cannot_memorise_copies_or_depend_on_order():
    # Without a calibration to fall back on, a fit on this many features learns any labels by heart.
    settings = choose_methods("topology", {"topology.neurons": 9})
    models = table(40, noise_features=200).of_methods(["topology"])
    copies = FeatureTable(
        *(pd.concat([part] * 4, ignore_index=True) for part in (models.facts, models.values)), models.columns
    )
    labels = copies.facts.label.to_numpy()
    assert metrics.auc(fitting.fit(copies, settings).judge(copies, 0.05).score.to_numpy(), labels) > 0.99
    judged = fitting.judge_out_of_fold(copies, settings, 0.05).sort_index()
    assert metrics.auc(judged.score.to_numpy(), labels) < 0.75
    backwards = fitting.judge_out_of_fold(copies.rows(copies.facts.index[::-1]), settings, 0.05)
    pd.testing.assert_frame_equal(backwards.sort_index(), judged)


def test_a_detector_is_refused_for_other_features():
    detector = builtin_detector(SETTINGS)
    for settings, complaint in [
        (replace(SETTINGS, effort="quick"), "--effort standard"),
        (choose_methods("head"), "the method topology"),
        (choose_methods("head,topology", {"topology.neurons": 9}), "other options"),
        (replace(SETTINGS, versions=SETTINGS.versions | {"head": 0}), "scan its labelled models again"),
    ]:
        with pytest.raises(TrojscanError, match=complaint):
            detector.check(settings)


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
    code = "import sys, trojscan.jobs.scan, trojscan.jobs.stored_runs, trojscan.topology\n"
    code += "print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
