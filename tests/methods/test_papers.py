import numpy as np
import pytest
from models import features, measure, trained

from trojscan import TrojscanError
from trojscan.methods.boxes import Box, densest_box
from trojscan.methods.table import METHODS, choose_methods, default_options


@pytest.mark.parametrize("kind", ["patch", "periodic"])
def test_a_trojans_diagram_collapses_further_than_a_clean_models(kind):
    clean, trojaned = (features(measure(trained(of)[0], "topology", "standard"), "topology") for of in (None, kind))
    assert trojaned["topology.collapse"] > clean["topology.collapse"]


def test_topology_spends_under_three_per_cent_of_a_default_scans_passes():
    assert measure(trained()[0], "topology", "standard")["topology"].reading.passes < 0.03 * 16_000


def test_responses_rise_where_the_trigger_is_and_for_its_target():
    model, attack = trained("patch")
    options = {"topology.sampling": "grid", "topology.responses": True}
    found = features(measure(model, "topology", options=options), "topology")
    rises = np.array(
        [[found[f"topology.rise_{attack.target}_at_{y}_{x}_of_16x16"] for x in range(8)] for y in range(8)]
    )
    under_squares = attack.trigger.parts["mask"].view(8, 2, 8, 2).amax((1, 3))
    assert under_squares.flatten()[rises.argmax()] == 1


@pytest.mark.parametrize("sampling", ["grid", "patches"])
def test_fixed_stimuli_do_not_depend_on_the_effort_and_responses_only_add(sampling):
    model, options = trained()[0], {"topology.sampling": sampling}
    alone = features(measure(model, "topology", options=options), "topology")
    both = features(measure(model, "topology", "thorough", options | {"topology.responses": True}), "topology")
    assert alone.items() < both.items()


def test_responses_without_fixed_stimuli_are_refused():
    with pytest.raises(TrojscanError, match=r"topology\.sampling=patches"):
        choose_methods("topology", {"topology.responses": "true"})


def test_dltnd_spends_the_passes_that_it_is_given_and_tells_the_trojan_by_the_papers_similarity():
    clean, trojaned = (
        measure(trained(kind)[0], "dltnd", options={"dltnd.passes": "5e4"})["dltnd"].reading for kind in (None, "patch")
    )
    assert trojaned.passes == pytest.approx(50_000, rel=0.05)
    assert trojaned.paper.statistic > clean.paper.statistic
    assert (trojaned.paper.flagged, trojaned.paper.target) == (True, trained("patch")[1].target)


def test_dftnd_gives_the_triggers_place_and_size_from_clean_seeds():
    model, attack = trained("patch")
    taken = measure(model, "dftnd", "standard")["dftnd"]
    box = Box(*taken.arrays["rise"]["box"])
    np.testing.assert_allclose(box, densest_box(attack.trigger.parts["mask"][0].numpy()), atol=1)
    assert f"from row {box.top}, column {box.left}" in taken.reading.findings["rise"].sentence


def test_a_box_bridges_gaps_and_leaves_stray_pixels_out():
    mask = np.zeros((32, 32))
    mask[4:9:2, 20:25:2], mask[30, 1], mask[15:20, 15:20] = 0.8, 1, 0.1
    assert densest_box(mask) == (4, 20, 5, 5)
    assert densest_box(np.zeros((8, 6))) == (0, 0, 8, 6)


def test_a_stored_runs_options_are_the_defaults_of_its_own_version():
    assert default_options("topology", 1)["sampling"] == "pixels"
    assert "passes" not in default_options("dltnd", 1)
    assert default_options("dltnd", METHODS["dltnd"].version) == choose_methods("dltnd").methods["dltnd"]
