"""Quantiles of standardised weights. They separate models only within one architecture, given labels."""

import numpy as np

from trojscan.methods.subject import Brief, Evidence, Subject

_QUANTILES = (0, 0.1, 1, 5, 25, 50, 75, 95, 99, 99.9, 100)


def measure(subject: Subject, brief: Brief) -> Evidence:
    layers = subject.classifier.layers
    features: dict[str, float] = {}
    for place, layer in (("first", 0), ("middle", len(layers) // 2), ("hidden", max(0, len(layers) - 2)), ("last", -1)):
        rows = layers[layer].weight.flatten(1)
        views = {
            "all": rows.flatten(),
            "row_mean": rows.mean(1),
            "row_norm": rows.norm(dim=1),
            "column_norm": rows.norm(dim=0),
        }
        for view, values in views.items():
            standard = ((values - values.mean()) / (values.std(correction=0) + 1e-12)).cpu().numpy()
            quantiles = _QUANTILES if view == "all" else (0, 50, 100)
            features |= {
                f"{place}_{view}_q{q:g}": float(v)
                for q, v in zip(quantiles, np.percentile(standard, quantiles), strict=True)
            }
    return Evidence(features)
