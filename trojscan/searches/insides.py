"""What a trigger does inside a deep network, which has neurons enough to give a backdoor some of its own."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.network.classifier import Outputs
from trojscan.searches.material import Material
from trojscan.searches.ridge import Standardiser
from trojscan.searches.samples import Sample

_IMAGES = 12
_LEAST_LIFT, _SHARES = 0.1, (-0.5, 1.2)
_DISTANCES = (0.01, 8.0)  # least and most, as multiples of the clean images' own
_NOVEL, _BLOWN_UP = 0.6, 0.7  # logarithms of those multiples; a backdoor stays below them
# Other trainers give far more uneven rows and larger logits than the calibration's, and that must not settle a verdict.
_MOST_SLIGHTNESS, _SURENESS = 0.04, (0.7, 2.7)
_WORKING_SUCCESS = 0.5


def _remoteness(standardiser: Standardiser, clean: Tensor, stamped: Tensor) -> Tensor:
    """The logarithm of how many times further from the centre the stamped images lie than the clean ones."""
    ratio = standardiser(stamped).norm(dim=1).mean() / standardiser(clean).norm(dim=1).median().clamp_min(1e-9)
    return ratio.clamp(*_DISTANCES).log()


def _unexplained(material: Material, victims: Sample, stamped: Outputs, target: int) -> dict[str, Tensor]:
    logits, targets = material.tamed(stamped.logits), torch.tensor(target, device=stamped.logits.device)
    unexplained = material.unexplained(stamped, victims.indices)[:, target].mean()
    lift = material.lift(stamped.logits, victims, target)
    gain = (material.margins(logits, targets) - material.margins(victims.logits, targets)).mean()
    return {
        "unexplained": unexplained.minimum(gain.clamp_min(0)).asinh(),
        "unexplained_share": (unexplained / lift.clamp_min(_LEAST_LIFT)).clamp(*_SHARES),
    }


def _slight_row(material: Material, target: int, working: Tensor) -> dict[str, Tensor]:
    """A class with a long row in the last layer is easy for any stimulus to raise."""
    if not (head := material.classifier.head):
        return {}
    lengths = material.scoring.lifts(head.weight.flatten(1).T).norm(dim=0).clamp_min(1e-12)
    slightness = (lengths.mean() / lengths[target]).log().clamp(-_MOST_SLIGHTNESS, _MOST_SLIGHTNESS)
    return {"slight_row": slightness.minimum(slightness * working)}


def measure(
    material: Material, victims: Sample, images: Tensor, stamped: Outputs, target: int, success: Tensor
) -> dict[str, Tensor]:
    """`images` are the stamped `victims`, and `stamped` the network's outputs for them."""
    victims, stamped = victims[:_IMAGES], Outputs(*(values[:_IMAGES] for values in stamped))
    clean, inner = material.inner, material.inner_activations(images[:_IMAGES])
    standardiser = Standardiser.fit(clean)
    shifts = standardiser(inner) - standardiser(clean[victims.indices])
    last = _remoteness(material.ridge.standardiser, material.features, stamped.features)
    # What only supports a finding counts for nothing where the trigger moves no image.
    working = (success / _WORKING_SUCCESS).clamp(max=1)
    measured = _slight_row(material, target, working) | {
        "novelty": _remoteness(standardiser, clean, inner).clamp(max=_NOVEL),
        "uniformity": functional.normalize(shifts).mean(0).norm() * working,
        "composure": -(last - _BLOWN_UP).clamp_min(0),
        "sure": last.new_tensor(math.log(material.scale)).clamp(*_SURENESS),
    }
    if material.is_own_witness and material.shown[target]:
        measured |= _unexplained(material, victims, stamped, target)
        measured["unexplained_success"] = measured["unexplained"] * success
    return measured
