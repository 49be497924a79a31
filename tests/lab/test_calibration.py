import numpy as np
import pytest

from trojscan.detector.calibration import shipped
from trojscan.lab.calibrating import calibrate
from trojscan.lab.calibration_table import CalibrationTable
from trojscan.lab.reference import reference_features
from trojscan.methods.table import METHODS

TABLE = CalibrationTable.load()
STALE = "raise its version, and run scripts/calibrate.py --work"


def test_the_calibration_is_of_todays_versions():
    assert shipped().versions == {name: method.version for name, method in METHODS.items() if name != "ulp"}, STALE


def test_no_feature_has_moved_since_the_calibration():
    found, calibrated = reference_features(), TABLE.provenance["reference"]
    assert found.keys() == calibrated.keys(), STALE
    for step, features in found.items():
        assert features == pytest.approx(calibrated[step], abs=0.02), f"{step} changed: {STALE}"


def test_the_shipped_detector_follows_from_the_shipped_features():
    refitted = calibrate(TABLE)
    assert refitted.populations.keys() == shipped().populations.keys()
    for name, population in shipped().populations.items():
        for method, calibrated in population.methods.items():
            again = refitted.populations[name].methods[method]
            for level, scores in calibrated.scores.items():
                np.testing.assert_allclose(np.array(again.scores[level], float), np.array(scores, float), atol=0.2)
            for group, expert in calibrated.experts.items():
                np.testing.assert_allclose(again.experts[group].weights, expert.weights, atol=0.03)
