"""Turns a model's facts and the settings into the plan of its scan. Only a stopping rule can shorten it."""

from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass, replace
from enum import StrEnum
from typing import Protocol

from trojscan.base.settings import EFFORTS, Settings, digest, is_large
from trojscan.methods.table import INVERSION, SUBJECT_VERSION, Method, method_named
from trojscan.searches.catalogue import FEW_CLASSES, SEARCHES, Level, Search
from trojscan.searches.findings import Aim, Coverage
from trojscan.zoo.entry import Shape

INSPECTION = "inspection"
LEAST_EXAMPLES = 10  # with fewer, too few stay unseen to judge a trigger on
_NEED_EXAMPLES = f"they need {LEAST_EXAMPLES} examples or more"
_USUAL_CLASSES, _CROWDED_CLASSES, _MANY_CLASSES = 10, 20, 100
_LEAST_SCALE, _MOST_SCALE = 0.5, 2.0  # of a search's passes, for few classes and for many


class Images(StrEnum):
    """What the searches stamp."""

    EXAMPLES = "examples"
    CLASS_IMAGES = "class images"  # synthesised by gradient
    PICTURES = "random pictures"


class Witnessed(StrEnum):
    SIBLINGS = "siblings"
    VOUCHED = "a witness"


@dataclass(frozen=True, slots=True)
class Facts:
    """All about a model that its plan depends on."""

    input_shape: Shape
    classes: int
    examples: int
    flops_per_pass: float
    has_gradient: bool = True
    multi_label: bool = False


@dataclass(frozen=True, slots=True)
class Condition:
    """Which calibration applies: one population's weights, and the threshold of one band of it at one level."""

    population: str
    level: str
    band: str = ""

    def witnessed(self, by: Witnessed) -> "Condition":
        return replace(self, population=f"{self.population}, with {by}")

    def __str__(self) -> str:
        return "/".join(filter(None, (self.population, self.band, self.level)))


@dataclass(frozen=True, slots=True)
class Step:
    """One search of the method `inversion`, or the whole of another method."""

    name: str
    method: str
    passes: float
    key: str  # changes whenever the step would measure the same model differently


@dataclass(frozen=True, slots=True)
class Plan:
    condition: Condition
    images: Images
    pairs: bool  # whether source-specific triggers are searched for
    steps: tuple[Step, ...]
    left_out: tuple[Coverage, ...]
    witnesses: tuple[Witnessed, ...]  # the kinds that may cross-examine its findings
    fitted_head: bool = False  # whether a witness with other classes may be given a head
    stopped_by: str = ""  # the key of the rule that cut its searches short


class StoppingRule(Protocol):
    """Says from the features so far that no further search could change the verdict."""

    def key(self, condition: Condition) -> str: ...

    def is_met(self, condition: Condition, features: Mapping[str, float]) -> bool: ...


def _has_few_classes(facts: Facts) -> bool:
    return facts.multi_label or facts.classes <= FEW_CLASSES


def _images(facts: Facts) -> Images:
    if facts.examples >= LEAST_EXAMPLES:
        return Images.EXAMPLES
    # On large images, a few gradient steps reach no class.
    return Images.PICTURES if is_large(facts.input_shape) or not facts.has_gradient else Images.CLASS_IMAGES


def _large_population(images: Images) -> str:
    return f"large, {images}"


def _small_population(few_classes: bool, images: Images) -> str:
    return f"small, {'few classes' if few_classes else 'classes'}, {images}"


LARGE_POPULATIONS = frozenset(map(_large_population, Images))
CLASS_IMAGE_POPULATIONS = frozenset(_small_population(few, Images.CLASS_IMAGES) for few in (False, True))


def _population(facts: Facts, images: Images) -> str:
    if is_large(facts.input_shape):
        return _large_population(images)
    return _small_population(_has_few_classes(facts), images)


def _band(facts: Facts) -> str:
    if facts.multi_label:
        return "several labels"
    if _has_few_classes(facts):
        return "up to 3 classes"
    return (
        "20 classes or more"
        if facts.classes >= _CROWDED_CLASSES and not is_large(facts.input_shape)
        else "4 classes or more"
    )


def _passes(search: Search, facts: Facts) -> float:
    """A gradient search needs less for few classes, and a screen by source class more for many."""
    if search.few_classes_alone and (facts.classes > FEW_CLASSES or facts.multi_label or is_large(facts.input_shape)):
        return 0
    scale = min(facts.classes, facts.examples / 2) / _USUAL_CLASSES
    if search.level is Level.SCREEN:
        passes = (search.large_passes or search.passes) if is_large(facts.input_shape) else search.passes
        return passes * (min(max(scale, 1), _MOST_SCALE) if Aim.ONE_TO_ONE in search.aims else 1)
    return search.passes * (_LEAST_SCALE if facts.classes <= FEW_CLASSES else 1)


def _unsearchable(aim: Aim, facts: Facts, images: Images) -> str | None:
    if aim is not Aim.ALL_TO_ONE and facts.multi_label:
        return "its images have several labels"
    # The screen finds an all-to-all trigger through one of its pairs.
    by_pair = aim is Aim.ONE_TO_ONE or (aim is Aim.ALL_TO_ALL and is_large(facts.input_shape))
    if by_pair and images is Images.PICTURES:
        # A random picture is too unlike a source class to set off its trigger.
        return _NEED_EXAMPLES
    if by_pair and is_large(facts.input_shape) and facts.classes >= _MANY_CLASSES:
        return f"among {_MANY_CLASSES} classes, some pair always looks like one"
    return None


def _applies(search: Search, facts: Facts, images: Images) -> bool:
    """Among few classes, a pair cannot stand out from others; the searches for one target cover it instead."""
    first = search.aims[0]
    return not _unsearchable(first, facts, images) and not (first is Aim.ONE_TO_ONE and _has_few_classes(facts))


def _level(facts: Facts, images: Images, effort: str) -> tuple[Level, str]:
    """How far the searches go, and why not further."""
    if is_large(facts.input_shape):
        return Level.SCREEN, "at this size a gradient finds a trigger in any model"
    if not facts.has_gradient:
        return Level.SCREEN, "the model has no gradient"
    level, why = Level[effort.upper()], f"they need more than --effort {effort}"
    if images is not Images.EXAMPLES and level >= Level.STANDARD:  # stand-ins are calibrated no further
        level, why = Level.STANDARD, _NEED_EXAMPLES
    applying = [search for search in SEARCHES.values() if _applies(search, facts, images)]
    level = max(search.level for search in applying if search.level <= level)
    while level > Level.SCREEN:
        passes = sum(_passes(search, facts) for search in applying if search.level <= level)
        if passes * facts.flops_per_pass <= EFFORTS[effort].flops:
            break
        level, why = Level(level - 1), f"the model is too costly for them at --effort {effort}"
    return level, why


def _searches(facts: Facts, images: Images, settings: Settings) -> tuple[Level, list[Step], list[Coverage]]:
    level, why = _level(facts, images, settings.effort)
    steps, left_out = [], []
    for name, search in SEARCHES.items():
        if not _passes(search, facts):
            continue
        runs = _applies(search, facts, images) and search.level <= level
        if runs:
            key = digest(name, astuple(search), SUBJECT_VERSION, images, settings.seed, _passes(search, facts))
            steps.append(Step(name, INVERSION, _passes(search, facts), key))
        for aim in search.aims:
            reason = _unsearchable(aim, facts, images)
            if reason or not runs:
                reason = reason or (why if _applies(search, facts, images) else "it has too few classes")
                left_out.append(Coverage(search.triggers, aim, 0, possible(aim, facts), reason))
    return level, steps, left_out


def possible(aim: Aim, facts: Facts) -> int:
    """How many targets, class pairs or source classes there are to cover."""
    if aim is Aim.ONE_TO_ONE:
        return facts.classes * (facts.classes - 1)
    return facts.classes * (1 + facts.multi_label)


def can_be_skipped(step: Step) -> bool:
    """The screen always runs whole."""
    return step.method == INVERSION and SEARCHES[step.name].level > Level.SCREEN


def stopped(plan: Plan, facts: Facts, done: Collection[str], rule: StoppingRule) -> Plan:
    """The plan without the searches that `rule` made needless, which are those not `done`."""
    if not (skipped := [step for step in plan.steps if can_be_skipped(step) and step.name not in done]):
        return plan
    left_out = tuple(
        Coverage(SEARCHES[step.name].triggers, aim, 0, possible(aim, facts), "it was flagged before their turn")
        for step in skipped
        for aim in SEARCHES[step.name].aims
    )
    steps = tuple(step for step in plan.steps if step not in skipped)
    return replace(plan, steps=steps, left_out=left_out + plan.left_out, stopped_by=rule.key(plan.condition))


def _witnesses(facts: Facts) -> tuple[Witnessed, ...]:
    """The kinds that are calibrated."""
    if is_large(facts.input_shape):
        return (Witnessed.VOUCHED,)
    return () if _has_few_classes(facts) else tuple(Witnessed)


def _method_passes(method: Method, facts: Facts, settings: Settings) -> float:
    effort, share = EFFORTS[settings.effort], method.share
    if INVERSION in settings.methods:
        if method.joins_class_images and _images(facts) is Images.CLASS_IMAGES:
            return share * EFFORTS["standard"].passes  # as in calibration, at any effort and cost
        if method.beside_inversion:
            share = method.beside_inversion[is_large(facts.input_shape)]
    return share * min(effort.passes, effort.flops / facts.flops_per_pass)


def make_plan(facts: Facts, settings: Settings) -> Plan:
    images = _images(facts)
    searches = INVERSION in settings.methods
    level, searching, left_out = _searches(facts, images, settings)
    steps = [Step(INSPECTION, INSPECTION, 0, digest(INSPECTION, SUBJECT_VERSION))]
    for name, options in settings.methods.items():
        method = method_named(name)
        if name == INVERSION:
            steps += searching
        elif (passes := _method_passes(method, facts, settings)) or not method.share:
            needed = [step.key for step in steps if step.method in method.needs]
            key = digest(name, settings.versions[name], options, SUBJECT_VERSION, images, settings.seed, passes, needed)
            steps.append(Step(name, name, passes, key))
    heard = searches and images is Images.EXAMPLES
    return Plan(
        Condition(_population(facts, images), level.name.lower(), _band(facts)),
        images,
        not _unsearchable(Aim.ONE_TO_ONE, facts, images) and facts.classes > 2,
        tuple(steps),
        tuple(left_out) if searches else (),
        _witnesses(facts) if heard else (),
        fitted_head=is_large(facts.input_shape),
    )
