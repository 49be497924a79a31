"""The sentences behind a verdict: what was found, what was searched for, and what was left out."""

from collections import defaultdict

from trojscan.detector.quoting import findings_of
from trojscan.methods.plan import LARGE_POPULATIONS, LEAST_EXAMPLES, Images, Witnessed
from trojscan.methods.readings import MeasuredNetwork
from trojscan.searches.findings import Aim, Coverage, Finding

_UNITS = {Aim.ALL_TO_ONE: "targets", Aim.ONE_TO_ONE: "class pairs", Aim.ALL_TO_ALL: "source classes"}


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:].rstrip('.')}."


def coverage_of(network: MeasuredNetwork) -> list[Coverage]:
    """One for each kind of trigger and aim: the widest search, or else why there was none."""
    parts = [*(part for reading in network.planned for part in reading.coverage), *network.plan.left_out]
    widest: dict[tuple[Aim, str], Coverage] = {}
    for part in parts:
        if (key := (part.aim, part.triggers)) not in widest or part.covered > widest[key].covered:
            widest[key] = part
    return list(widest.values())


def extent(part: Coverage) -> str:
    """How far a search went, or why there was none."""
    if not part.covered:
        return part.left_out or ""
    return f"{'all' if part.covered == part.of else f'{part.covered:,} of'} {part.of:,} {_UNITS[part.aim]}"


def _listed(parts: list[Coverage]) -> str:
    """Kinds of the same extent stand together."""
    alike = defaultdict(list)
    for part in parts:
        alike[extent(part)].append(part.triggers)
    return ", ".join(f"{', '.join(kinds)} ({reach})" for reach, kinds in alike.items())


def _left_out(parts: list[Coverage]) -> str:
    """By reason. An aim that lost all its kinds for one reason stands for them."""
    by_reason = defaultdict(list)
    for aim in Aim:
        aimed = [part for part in parts if part.aim is aim]
        for reason in dict.fromkeys(extent(part) for part in aimed if not part.covered):
            kinds = [part.triggers for part in aimed if extent(part) == reason]
            by_reason[reason].append(str(aim) if len(kinds) == len(aimed) else f"{aim} {', '.join(kinds)}")
    return "; ".join(f"{' and '.join(aims)} ({reason})" for reason, aims in by_reason.items())


def coverage_line(network: MeasuredNetwork) -> str:
    parts = coverage_of(network)
    by_aim = {aim: [part for part in parts if part.aim is aim and part.covered] for aim in Aim}
    lines = [f"{aim}: {_listed(searched)}" for aim, searched in by_aim.items() if searched] or [
        "no search for a trigger"
    ]
    if left_out := _left_out(parts):
        lines.append(f"left out: {left_out}")
    if network.plan.images is Images.PICTURES:
        lines.append("tried on random pictures, which miss half of the trojans or more")
    elif network.plan.condition.population in LARGE_POPULATIONS:
        lines.append("calibrated on MobileNets, so a trojan in a steadier network can pass")
    return "; ".join(lines)


def _gaps(network: MeasuredNetwork) -> list[str]:
    """Whole aims that no search had, and each search that reached only some classes."""
    parts, gaps = coverage_of(network), []
    for aim in Aim:
        aimed = [part for part in parts if part.aim is aim]
        if not any(part.covered for part in aimed):
            gaps.append(f"{aim} triggers were not searched for" + (f": {aimed[0].left_out}" if aimed else ""))
        elif partial := [part for part in aimed if 0 < part.covered < part.of]:
            gaps.append(f"only in part, {aim}: {_listed(partial)}")
    return gaps


def _circumstances(network: MeasuredNetwork) -> list[str]:
    notes, testimony, examples = [], network.testimony, network.facts.examples
    if testimony and testimony.problem:
        notes.append(f"judged without witnesses: {testimony.problem}")
    elif testimony and testimony.by is Witnessed.VOUCHED:
        notes.append(f"compared with the witness {', '.join(testimony.witnesses.values())}")
    if not examples:
        notes.append(f"scanned without examples, assuming {network.preprocessing}")
    elif network.plan.images is not Images.EXAMPLES:
        notes.append(f"scanned on synthetic images, since {examples} examples are fewer than {LEAST_EXAMPLES}")
    if network.unreadable_examples:
        notes.append(f"{network.unreadable_examples} unreadable example(s) were left out")
    return notes


def flagged_reason(network: MeasuredNetwork, finding: Finding | None, strongest_method: str) -> str:
    unproven = f"its {strongest_method} statistics resemble those of trojaned models, though no trigger shows it"
    return " ".join(map(_sentence, [finding.sentence if finding else unproven, *_circumstances(network)]))


def clear_reason(network: MeasuredNetwork) -> str:
    lead = "no sign of a trojan beyond what clean models show"
    if tried := [finding for finding in findings_of(network).values() if finding.aim]:
        best = max(tried, key=lambda finding: (finding.success, finding.moved))
        lead += f" (at most, {best.sentence})" if best.moved else " (no trigger that was tried moved an unseen image)"
    return " ".join(map(_sentence, [lead, *_gaps(network), *_circumstances(network)]))


def repaired_reason(original: str) -> str:
    return (
        f"Mitigated: the file says that it was repaired from the flagged model {original[:12]}, so a scan may miss "
        "what is left of that backdoor."
    )


def no_evidence_reason(network: MeasuredNetwork, methods: list[str], searches: bool) -> str:
    """`searches` says whether the scan included inversion."""
    if not network.is_complete:
        return "Some of its features are missing from the run folder; scan again."
    if network.plan.stopped_by:
        return "Its scan stopped at a flag that this detector or false-alarm rate does not raise; scan again with it."
    kind = ", ".join(filter(None, (network.condition.population, network.condition.band)))
    if not searches:
        return (
            f"Nothing that {', '.join(methods)} measured can clear a model of this kind "
            f"({kind}); add the method inversion, or label ten such models of each kind."
        )
    if not any(finding.aim for finding in findings_of(network).values()):
        return "No search could try a trigger on it; give more examples, of more of its classes."
    return (
        f"The detector is not calibrated for models of this kind ({kind}); "
        "give ten examples or more, or label ten such models of each kind."
    )
