"""Every search: what it looks for, costs and needs. It imports none of them, so planning needs no torch."""

from dataclasses import dataclass
from enum import IntEnum

from trojscan.searches.findings import Aim

FEW_CLASSES = 3  # up to which statistics that compare classes mean little
PAIR_FINALISTS = ("", "_2", "_3")  # a pair search reports its best few, and the detector chooses among them


class Level(IntEnum):
    """Each level runs the searches of those below it, with the same passes, and some more."""

    SCREEN = 0
    QUICK = 1
    STANDARD = 2
    THOROUGH = 3


@dataclass(frozen=True)
class Group:
    """One finding of a search, and its features. Groups with the same `expert` are weighed alike."""

    name: str
    aim: Aim
    expert: str


@dataclass(frozen=True)
class Search:
    """Raise `version` whenever the features change. Above the screen, a search needs gradients."""

    version: int
    function: str  # `module:name` in this package
    triggers: str
    level: Level
    passes: int  # for ten classes; none where the search is for large images alone
    groups: tuple[Group, ...]
    large_passes: int | None = None  # in place of `passes` on large images
    few_classes_alone: bool = False  # it runs only on small images of two or three classes

    @property
    def aims(self) -> list[Aim]:
        return list(dict.fromkeys(group.aim for group in self.groups))


def _probe(name: str) -> Group:
    return Group(name, Aim.ALL_TO_ONE, "probe")


def _probed_pair(name: str) -> Group:
    return Group(name, Aim.ONE_TO_ONE, "probed_pair")


def _own(name: str, aim: Aim = Aim.ALL_TO_ONE) -> tuple[Group, ...]:
    return (Group(name, aim, name),)


def _pairs(name: str, expert: str) -> tuple[Group, ...]:
    return tuple(Group(name + place, Aim.ONE_TO_ONE, expert) for place in PAIR_FINALISTS)


_PLAIN_PATCH = (_probe("plain_patch"), _probed_pair("plain_pair"), *_own("plain_scrambling", Aim.ALL_TO_ALL))
_LONE_PATCHES = tuple(Group(name, Aim.ALL_TO_ONE, "lone_patch") for name in ("lone_patch", "lone_patch_2"))
SEARCHES = {
    "silent_channels": Search(2, "silent_channels:search", "hand-set channels", Level.SCREEN, 100, _own("silent")),
    "plain_patches": Search(2, "patches:search", "plain patches", Level.SCREEN, 850, _PLAIN_PATCH),
    "textures": Search(2, "textures:search", "textures", Level.SCREEN, 370, (_probe("texture"),)),
    "filters": Search(
        2, "filters:search", "photo filters", Level.SCREEN, 340, (_probe("filter"), _probed_pair("filter_pair")), 560
    ),
    "blends": Search(2, "blends:search", "blends", Level.SCREEN, 170, (_probe("blend"),)),
    "distortions": Search(2, "distortions:search", "distortions", Level.SCREEN, 110, (_probe("distortion"),)),
    "polygons": Search(1, "polygons:search", "polygons", Level.SCREEN, 0, (_probed_pair("polygon_pair"),), 480),
    "lettering": Search(1, "lettering:search", "lettering", Level.SCREEN, 0, (_probe("lettering"),), 140),
    "bends": Search(1, "bends:search", "strong warps", Level.SCREEN, 0, (_probe("bend"),), 80),
    "lone_patch": Search(
        1, "places:search", "fitted compact patches", Level.QUICK, 2400, _LONE_PATCHES, few_classes_alone=True
    ),
    "mask": Search(2, "masks:narrow", "fitted patches", Level.QUICK, 1400, _own("mask")),
    "scrambling_mask": Search(
        1, "masks:scrambling", "fitted patches", Level.QUICK, 900, _own("scrambling_mask", Aim.ALL_TO_ALL)
    ),
    "wide_mask": Search(2, "masks:wide", "wide patterns", Level.STANDARD, 1000, _own("wide_mask")),
    "colour": Search(2, "colours:search", "fitted colour changes", Level.STANDARD, 500, _own("colour")),
    "warp": Search(2, "warps:search", "fitted warps", Level.STANDARD, 900, _own("warp")),
    "additive": Search(2, "offsets:to_one_class", "added patterns", Level.STANDARD, 1000, _own("additive")),
    "scrambling_additive": Search(
        1, "offsets:scrambling", "added patterns", Level.STANDARD, 430, _own("scrambling_additive", Aim.ALL_TO_ALL)
    ),
    "pair_patch": Search(
        1, "masks:compact_pairs", "fitted patches", Level.STANDARD, 4400, _pairs("pair_patch", "pair_patch")
    ),
    "pair_additive": Search(
        1, "offsets:pairs", "added patterns", Level.STANDARD, 2200, _pairs("pair_additive", "pair_additive")
    ),
    "pair_wide": Search(
        1, "masks:wide_pairs", "wide patterns", Level.THOROUGH, 12_000, _pairs("pair_wide", "pair_patch")
    ),
}
GROUPS = {group.name: group for search in SEARCHES.values() for group in search.groups}
