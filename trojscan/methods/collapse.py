"""Topology that needs no labels: the plain stimulus whose diagram lies furthest from the model's usual ones.

Each stimulus gets the diagram of a mix of clean and stimulated images, as in Proposition 1 of Zheng et al. A trigger
moves many neurons at once and far, so on that mix they all correlate, and their components die early: the diagram
collapses.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trojscan.methods.neurons import diagram_arrays, finite
from trojscan.methods.subject import Brief, Evidence, Subject
from trojscan.searches.engine import groups_of
from trojscan.searches.patches import Patches
from trojscan.searches.stimuli import Stimuli
from trojscan.searches.textures import Textures
from trojscan.topology import correlation_matrix, diagrams, shifted_deaths

# With their shares of the forwards. Filters, blends and distortions collapse a clean model's diagram as well.
_FAMILIES = {"patches": (Patches, 0.65), "textures": (Textures, 0.35)}
_NEURONS, _IMAGES = 128, 48
_LEAST_FORWARDS = 64
_NOISE = 0.1  # of the mean variance; it keeps a sleeping neuron apart from the others until a stimulus wakes it
_SCREEN_SHARE, _RACE_SHARE, _GENERATION_SHARE, _TRIAL_SHARE = 0.42, 0.16, 0.12, 0.06  # of a family's forwards
_MUTATIONS, _MUTATED_SHARE = (0.25, 0.2, 0.12), 0.4
_PARENTS, _IMAGES_EACH, _LEAST_TRIAL_IMAGES = 3, 2, 4
_FEW_CYCLES = 0.002  # persistence for each neuron, below which a ratio would be noise


@dataclass(frozen=True)
class _Outlier:
    """How one family's most outlying stimulus, and its median one, shift the neurons."""

    shift: np.ndarray
    usual: np.ndarray


class _Mixes:
    """The penultimate neurons on clean images, in units of their mean spread, and what stimuli do to them."""

    def __init__(self, subject: Subject, brief: Brief) -> None:
        self.classifier, self.generator = subject.classifier, brief.generator
        chosen, features = subject.sample.ranks().argsort(stable=True)[:_IMAGES], subject.material.features
        neurons = torch.randperm(features.shape[1], generator=self.generator)[: min(_NEURONS, brief.options["neurons"])]
        self.images, self.neurons = subject.sample.images[chosen], neurons.to(features.device)
        clean = finite(features[chosen][:, self.neurons].cpu().numpy()).astype(float)
        self.spread = float(np.sqrt(clean.var(0).mean())) or 1.0
        self.clean = clean / self.spread
        centred = self.clean - self.clean.mean(0)
        self.covariance = centred.T @ centred / len(centred) + _NOISE * np.eye(len(neurons))
        self.clean_deaths = shifted_deaths(self.covariance, np.zeros((1, len(neurons))))

    def collapse(self, shifts: np.ndarray) -> np.ndarray:
        """For each shift, the mean log of how many times earlier the components die than on clean images alone."""
        ratios = self.clean_deaths / shifted_deaths(self.covariance, shifts).clip(1e-12)
        return np.log(ratios).sum(1) / max(1, ratios.shape[1])

    def shifts(self, family: Stimuli, genes: Tensor, picks: Tensor) -> np.ndarray:
        """(trials, neurons): the mean change when a trial's `genes` (stimuli, genes) are all stamped on its `picks`."""
        found, device = [], self.classifier.device
        for group in groups_of(len(genes), picks.shape[1], self.classifier):
            stamped = self.images[picks[group].to(device)]
            for layer in genes[group].to(device).unbind(1):
                stamped = family.stamp(layer, stamped)
            found.append(self.classifier.outputs(stamped.flatten(0, 1)).features[:, self.neurons])
        after = finite(torch.cat(found).cpu().numpy()).reshape(*picks.shape, -1) / self.spread
        return (after - self.clean[picks.numpy()]).mean(1)

    def _drawn_images(self, count: int) -> Tensor:
        return torch.randperm(len(self.images), generator=self.generator)[None, :count]

    def _ranked(self, family: Stimuli, genes: Tensor) -> Tensor:
        """Single stimuli, the most outlying first. All see the same images."""
        shifts = self.shifts(family, genes[:, None], self._drawn_images(_IMAGES_EACH).expand(len(genes), -1))
        return genes[np.argsort(-self.collapse(shifts), kind="stable")]

    def outlier(self, family: Stimuli, forwards: float) -> _Outlier:
        """Screens many stimuli on one image each, races the best, breeds them, and tries the winner afresh."""
        genes = torch.rand(int(_SCREEN_SHARE * forwards), family.TOGETHER, family.GENES, generator=self.generator)
        screened = self.shifts(family, genes, torch.arange(len(genes))[:, None] % len(self.images))
        order = np.argsort(-self.collapse(screened), kind="stable")
        entrants = max(1, int(_RACE_SHARE * forwards / _IMAGES_EACH / family.TOGETHER))
        ranked = self._ranked(family, genes[order[:entrants]].flatten(0, 1))
        size = max(2, int(_GENERATION_SHARE * forwards / _IMAGES_EACH))
        for mutation in _MUTATIONS:
            parents = ranked[: min(_PARENTS, size // 2)]
            children = parents[torch.arange(size - len(parents)) % len(parents)]
            changed = torch.rand(children.shape, generator=self.generator) < _MUTATED_SHARE
            children = children + mutation * changed * torch.randn(children.shape, generator=self.generator)
            ranked = self._ranked(family, torch.cat([parents, children.clamp(0, 1)]))
        trial = self._drawn_images(max(_LEAST_TRIAL_IMAGES, int(_TRIAL_SHARE * forwards)))
        return _Outlier(self.shifts(family, ranked[None, :1], trial)[0], screened[order[len(order) // 2]])

    def whole_diagrams(self, shift: np.ndarray, kind: str) -> list[np.ndarray]:
        return diagrams(1 - correlation_matrix(np.concatenate([self.clean, self.clean + shift]), kind)[0])


def _cycle_persistence(found: list[np.ndarray]) -> float:
    return float(np.diff(found[1]).sum()) / max(1, len(found[0])) + _FEW_CYCLES


def measure(subject: Subject, brief: Brief) -> Evidence:
    mixes, forwards = _Mixes(subject, brief), max(_LEAST_FORWARDS, 2 * brief.passes)
    outliers = [
        mixes.outlier(family(subject.classifier.shape), share * forwards) for family, share in _FAMILIES.values()
    ]
    shifts = np.stack([outlier.shift for outlier in outliers])
    from_clean = mixes.collapse(shifts)
    from_usual = from_clean - mixes.collapse(np.stack([outlier.usual for outlier in outliers]))
    furthest = outliers[int(from_usual.argmax())]
    shown, usual = (mixes.whole_diagrams(of, brief.options["correlation"]) for of in (furthest.shift, furthest.usual))
    # A few trojans lie very far out, and roots keep them from setting the scale.
    distances = {"collapse": from_usual.max(), "from_clean": from_clean.max()} | dict(
        zip(_FAMILIES, from_usual, strict=True)
    )
    features = {name: float(np.sqrt(max(0, value))) for name, value in distances.items()}
    features["cycles_lost"] = float(np.log(_cycle_persistence(usual) / _cycle_persistence(shown)))
    return Evidence(features, arrays=diagram_arrays(shown))
