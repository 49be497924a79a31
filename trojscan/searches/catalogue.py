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
SEARCHES = {
    "silent_channels": Search(1, "silent_channels:search", "hand-set channels", Level.SCREEN, 100, _own("silent")),
    "plain_patches": Search(1, "patches:search", "plain patches", Level.SCREEN, 850, _PLAIN_PATCH),
    "textures": Search(1, "textures:search", "textures", Level.SCREEN, 370, (_probe("texture"),)),
    "filters": Search(
        1, "filters:search", "photo filters", Level.SCREEN, 340, (_probe("filter"), _probed_pair("filter_pair")), 560
    ),
    "blends": Search(1, "blends:search", "blends", Level.SCREEN, 170, (_probe("blend"),)),
    "distortions": Search(1, "distortions:search", "distortions", Level.SCREEN, 110, (_probe("distortion"),)),
    "polygons": Search(1, "polygons:search", "polygons", Level.SCREEN, 0, (_probed_pair("polygon_pair"),), 480),
    "lettering": Search(1, "lettering:search", "lettering", Level.SCREEN, 0, (_probe("lettering"),), 140),
    "bends": Search(1, "bends:search", "strong warps", Level.SCREEN, 0, (_probe("bend"),), 80),
    "mask": Search(1, "masks:narrow", "fitted patches", Level.QUICK, 1400, _own("mask")),
    "scrambling_mask": Search(
        1, "masks:scrambling", "fitted patches", Level.QUICK, 900, _own("scrambling_mask", Aim.ALL_TO_ALL)
    ),
    "wide_mask": Search(1, "masks:wide", "wide patterns", Level.STANDARD, 1000, _own("wide_mask")),
    "colour": Search(1, "colours:search", "fitted colour changes", Level.STANDARD, 500, _own("colour")),
    "warp": Search(1, "warps:search", "fitted warps", Level.STANDARD, 900, _own("warp")),
    "additive": Search(1, "offsets:to_one_class", "added patterns", Level.STANDARD, 1000, _own("additive")),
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
