import pytest

from trojscan.detector.builtin import builtin_detector
from trojscan.detector.calibration import shipped
from trojscan.detector.stopping import stopping_rule
from trojscan.jobs.stored_runs import rejudge, report
from trojscan.methods.plan import Facts, make_plan
from trojscan.methods.table import choose_methods
from trojscan.run.scanner import Scanner

OPTIONS = {"methods": "inversion", "effort": "standard"}


def stopped(run):
    return [bool(record.measurement.networks[0].plan.stopped_by) for record in rejudge(str(run)).records]


@pytest.fixture
def trojan(entries):
    return entries[1].uri


def test_a_scan_stops_at_a_flag_that_the_remaining_searches_could_only_strengthen(trojan, scan, tmp_path, monkeypatch):
    short = scan(trojan, **OPTIONS).iloc[0]
    assert (short.verdict, stopped(tmp_path / "run")) == ("flagged", [True])
    assert "it was flagged before their turn" in short.coverage
    with monkeypatch.context() as patch:
        patch.delattr(Scanner, "perform")
        assert scan(trojan, **OPTIONS).probability.iloc[0] == short.probability

    scan(trojan, **OPTIONS, false_alarm_rate=1e-30)
    whole = scan(trojan, **OPTIONS).iloc[0]
    assert (stopped(tmp_path / "run"), "their turn" in whole.coverage) == ([False], False)
    assert (whole.probability >= short.probability, whole.target_class) == (True, short.target_class)


def test_a_stopped_scan_clears_nothing_once_its_flag_is_lifted(trojan, scan, tmp_path):
    scan(trojan, **OPTIONS)
    lifted = report(tmp_path / "run", false_alarm_rate=1e-30).iloc[0]
    assert (lifted.verdict, "scan again" in lifted.reason) == ("unscanned", True)


def test_no_scan_stops_on_a_clean_model_or_before_a_witness_has_spoken(trojan, entries, scan, tmp_path):
    for model, witness in ((entries[0].uri, None), (trojan, entries[0].uri)):
        scan(model, **OPTIONS, witness=witness)
        assert stopped(tmp_path / "run") == [False]


def test_no_scan_stops_before_every_method_that_counts_has_spoken():
    settings = choose_methods()
    rule, condition = stopping_rule(settings, 0.05), make_plan(Facts((1, 28, 28), 10, 0, 1e6), settings).condition
    experts = builtin_detector(settings).fusions[str(condition)].experts
    searched = dict.fromkeys(experts["inversion"]["mask"].features, 100.0)
    assert not rule.is_met(condition, searched)
    assert rule.is_met(condition, searched | dict.fromkeys(experts["margin"]["noise"].features, 0.0))


def test_what_stopping_relies_on_holds_in_the_calibration():
    for name, population in shipped().populations.items():
        if population.joined_as:
            alone = shipped().populations[population.joined_as].methods["inversion"].experts
            assert alone.items() <= population.methods["inversion"].experts.items(), name
