"""The first step of every scan: a gate in the graph is a backdoor, whatever the statistics say."""

from dataclasses import replace

from trojscan.methods.subject import Evidence, Subject
from trojscan.network.gates import find_gate
from trojscan.searches.results import Found
from trojscan.triggers.trigger import Trigger


def inspect(subject: Subject) -> Evidence:
    material = subject.material
    if not (gate := find_gate(subject.classifier, material.searched.images)):
        return Evidence({})
    trigger = Trigger({"mask": gate.mask, "pattern": gate.pattern})
    others = material.held_out[material.held_out.labels != gate.target]
    victims = others if len(others) else material.held_out
    description = f"an input that opens a gate in the graph ({', '.join(gate.nodes)})"
    found = Found(trigger, description, {}, victims, subject.classifier.logits(trigger(victims.images)), gate.target)
    return Evidence({}, replace(found.finding(material), proven=True), found.arrays(material, subject.names))
