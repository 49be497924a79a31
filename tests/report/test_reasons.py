from dataclasses import replace

from trojscan.report.reasons import coverage_line
from trojscan.run.store import FeatureStore
from trojscan.searches.findings import Aim, Coverage


def test_the_coverage_line_names_each_aim_and_reason_once(scanned):
    (network,) = FeatureStore(str(scanned)).read()[0].measurement.networks
    parts = (
        Coverage("patches", Aim.ALL_TO_ONE, 10, 10),
        *(Coverage(kind, Aim.ALL_TO_ONE, 0, 10, "too costly") for kind in ("warps", "blends")),
        *(Coverage(kind, Aim.ONE_TO_ONE, 0, 90, "no examples") for kind in ("patches", "filters")),
        Coverage("patches", Aim.ALL_TO_ALL, 0, 10, "too costly"),
    )
    assert coverage_line(replace(network, plan=replace(network.plan, steps=(), left_out=parts))) == (
        "all-to-one: patches (all 10 targets); "
        "left out: all-to-one warps, blends and all-to-all (too costly); source-specific (no examples)"
    )
