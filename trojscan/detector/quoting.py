"""Chooses, among a network's findings, the one that is most likely its backdoor."""

from collections.abc import Mapping

import numpy as np

from trojscan.methods.readings import MeasuredNetwork
from trojscan.searches.findings import Aim, Finding

Key = tuple[str, str]  # a method and one of its groups
_CONVINCING_LOG_ODDS = 2.0
_CONVINCING_SUCCESS, _NEARLY_ALL = 0.5, 0.9


def findings_of(network: MeasuredNetwork) -> dict[Key, Finding]:
    return {(reading.method, group): found for reading in network.planned for group, found in reading.findings.items()}


def quoted(network: MeasuredNetwork, odds: Mapping[Key, float]) -> Key | None:
    """`odds` are the detector's for each finding. None where no finding shows anything."""
    findings = findings_of(network)
    if proven := [key for key, found in findings.items() if found.proven]:
        return proven[0]
    shown = {key: found for key, found in findings.items() if key in odds and found.shows_something}
    tried = {key: found for key, found in shown.items() if found.aim}
    if not (contenders := tried or shown):
        return None

    def support(key: Key) -> tuple[float, float]:
        """Several searches find a backdoor's target, where an ordinary weakness shows in one."""
        agreeing = [odds[other] for other, found in contenders.items() if found.target == contenders[key].target]
        return float(np.logaddexp(0, agreeing).sum()), odds[key]

    best = max(contenders, key=support)
    # A trigger that moves every class also moves each pair, and the wider finding says more.
    wider = [
        key
        for key, found in tried.items()
        if found.aim is not Aim.ONE_TO_ONE
        and (
            (found.target == contenders[best].target and found.success >= _NEARLY_ALL)
            or (odds[key] > _CONVINCING_LOG_ODDS and found.success >= _CONVINCING_SUCCESS)
        )
    ]
    return max(wider, key=support) if wider and contenders[best].aim is Aim.ONE_TO_ONE else best
