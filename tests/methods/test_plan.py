from dataclasses import replace
from itertools import takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trojscan.base.settings import EFFORTS, is_large
from trojscan.detector.builtin import builtin_detector
from trojscan.methods.plan import Facts, Images, make_plan
from trojscan.methods.table import choose_methods
from trojscan.searches import catalogue
from trojscan.searches.catalogue import SEARCHES, Level
from trojscan.searches.findings import Aim

SMALL, LARGE = Facts((3, 32, 32), 10, 100, 1e7), Facts((3, 224, 224), 10, 100, 2e8)
FACTS = st.builds(
    Facts,
    st.sampled_from([(1, 28, 28), (3, 95, 400), (3, 96, 96), (3, 384, 384)]),
    st.sampled_from([2, 3, 4, 10, 43, 100, 1000]),
    st.sampled_from([0, 4, 10, 300]),
    st.floats(1e4, 1e12),
    multi_label=st.booleans(),
)
DETECTOR = builtin_detector(choose_methods())


def searches(plan):
    return {step.name: step for step in plan.steps if step.method == "inversion"}


@given(FACTS, st.sampled_from(list(EFFORTS)))
def test_every_search_runs_or_is_stated_as_left_out(facts, effort):
    plan = make_plan(facts, choose_methods(effort=effort))
    left_out = {(part.triggers, part.aim) for part in plan.left_out if part.left_out}
    for name, search in SEARCHES.items():
        if search.few_classes_alone or not (search.passes or is_large(facts.input_shape)):
            continue
        assert name in searches(plan) or all((search.triggers, aim) in left_out for aim in search.aims)


@given(FACTS, st.sampled_from(list(EFFORTS)))
def test_the_calibration_is_that_of_the_searches_that_run(facts, effort):
    plan = make_plan(facts, choose_methods(effort=effort))
    assert max(SEARCHES[name].level for name in searches(plan)) == Level[plan.condition.level.upper()]
    experts = DETECTOR.fusions[str(plan.condition)].experts["inversion"]
    assert all(SEARCHES[name].groups[0].name in experts for name in searches(plan).keys() - {"silent_channels"})
    assert all(str(plan.condition.witnessed(by)) in DETECTOR.fusions for by in plan.witnesses)


@pytest.mark.parametrize("passes", [6_667, 8_888])
def test_a_model_too_costly_for_the_pair_searches_is_judged_without_them(passes):
    plan = make_plan(replace(SMALL, flops_per_pass=EFFORTS["standard"].flops / passes), choose_methods())
    assert ("pair_patch" in searches(plan), plan.condition.level) == (False, "quick")
    assert any(part.aim is Aim.ONE_TO_ONE and "too costly" in part.left_out for part in plan.left_out)


def test_large_images_have_a_threshold_of_their_own_and_one_screen_at_any_cost():
    cheap, costly = (make_plan(replace(LARGE, flops_per_pass=flops), choose_methods()) for flops in (2e8, 7e10))
    assert (searches(cheap), cheap.pairs) == (searches(costly), True)
    small = make_plan(SMALL, choose_methods(effort="quick"))
    assert DETECTOR.fusions[str(cheap.condition)].clean_scores != DETECTOR.fusions[str(small.condition)].clean_scores


@given(FACTS, st.sampled_from(list(EFFORTS)))
def test_places_are_compared_wherever_gradients_meet_few_classes(facts, effort):
    plan = make_plan(facts, choose_methods(effort=effort))
    wanted = plan.condition.band == "up to 3 classes" and "mask" in searches(plan)
    assert ("lone_patch" in searches(plan)) == wanted


def test_without_examples_pairs_are_searched_on_class_images_but_not_on_random_pictures():
    small, large = (make_plan(replace(facts, examples=0), choose_methods()) for facts in (SMALL, LARGE))
    assert searches(small).keys() == searches(make_plan(SMALL, choose_methods())).keys()
    assert (small.pairs, large.pairs) == (True, False)
    assert {part.left_out for part in large.left_out if part.triggers == "polygons"} == {
        "they need 10 examples or more"
    }


@given(FACTS, st.sampled_from(list(EFFORTS)))
def test_a_method_that_counts_beside_the_searches_runs_first_and_as_it_was_calibrated(facts, effort):
    plan = make_plan(facts, choose_methods(effort=effort))
    joined = DETECTOR.fusions[str(plan.condition)].experts.keys() - {"inversion"}
    assert joined == ({"margin"} if plan.images is Images.CLASS_IMAGES else set())
    first = takewhile(lambda step: step.method != "inversion", plan.steps)
    assert [step.passes for step in first if step.method in joined] == [800] * len(joined)


def test_a_search_that_could_not_move_is_not_planned():
    plan = make_plan(replace(SMALL, has_gradient=False), choose_methods())
    assert {SEARCHES[name].level for name in searches(plan)} == {Level.SCREEN}


def test_a_changed_search_changes_its_own_key_alone(monkeypatch):
    before = searches(make_plan(SMALL, choose_methods()))
    monkeypatch.setitem(catalogue.SEARCHES, "warp", replace(SEARCHES["warp"], version=99))
    after = searches(make_plan(SMALL, choose_methods()))
    assert [name for name in before if before[name] != after[name]] == ["warp"]


@pytest.mark.parametrize("facts", [SMALL, replace(SMALL, classes=2), LARGE])
def test_topology_gets_few_passes_where_it_does_not_count(facts):
    passes = {step.name: step.passes for step in make_plan(facts, choose_methods()).steps}
    assert passes["topology"] < 0.03 * sum(passes.values())
    assert passes["topology"] < make_plan(facts, choose_methods("topology")).steps[-1].passes
