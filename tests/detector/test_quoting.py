from trojscan.detector.quoting import quoted
from trojscan.methods.plan import Facts, make_plan
from trojscan.methods.readings import MeasuredNetwork, Reading
from trojscan.methods.table import choose_methods
from trojscan.searches.findings import Aim, Finding


def choice(**findings):
    """Each finding is its log-odds, source, target, moved images and images."""
    plan = make_plan(facts := Facts((1, 28, 28), 10, 100, 1e6), choose_methods("inversion"))
    typed = {
        group: Finding("", target, source, Aim.ALL_TO_ONE if source is None else Aim.ONE_TO_ONE, images, moved)
        for group, (_, source, target, moved, images) in findings.items()
    }
    step = plan.steps[-1]
    network = MeasuredNetwork(
        "", facts, "", None, "", plan, {step.name: Reading("inversion", step.key, findings=typed)}
    )
    key = quoted(network, {("inversion", group): found[0] for group, found in findings.items()})
    return key and key[1]


def test_a_trigger_that_moves_nothing_is_never_quoted():
    assert choice(pair_patch=(6, 1, 2, 0, 2), mask=(-1, None, 3, 20, 30)) == "mask"
    assert choice(pair_patch=(6, 1, 2, 1, 1), warp=(3, None, 3, 2, 30)) is None


def test_a_convincing_wide_finding_is_quoted_before_a_stronger_pair():
    assert choice(pair_patch=(8, 1, 2, 4, 4), mask=(3, None, 2, 30, 30)) == "mask"
    assert choice(pair_patch=(8, 1, 2, 4, 4), mask=(-1, None, 2, 30, 30)) == "mask"
    assert choice(pair_patch=(8, 1, 2, 4, 4), mask=(-1, None, 2, 20, 30)) == "pair_patch"
    assert choice(pair_patch=(8, 1, 2, 4, 4), mask=(-1, None, 5, 30, 30)) == "pair_patch"


def test_a_target_that_several_searches_find_beats_a_lone_finding():
    assert choice(warp=(6, None, 4, 28, 30), mask=(5, None, 0, 30, 30), wide_mask=(4, None, 0, 30, 30)) == "mask"
