import sys

import pandas as pd
import pytest

import trojscan
from trojscan.jobs import stored_runs
from trojscan.methods import table

SOURCE = """
import torch

def measure(subject, brief):
    logits = subject.classifier.logits(torch.rand(64, *subject.classifier.shape, generator=brief.generator).round())
    return {"one_sided": logits.softmax(1).mean(0).max() * float(brief.options.get("scale", FACTOR))}
"""
METHOD = "own_methods.noise:measure"


@pytest.fixture
def module(tmp_path, monkeypatch):
    (package := tmp_path / "code" / "own_methods").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "noise.py").write_text(SOURCE.replace("FACTOR", "1"))
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield package / "noise.py"
    for name in ("own_methods", "own_methods.noise"):
        sys.modules.pop(name, None)


def test_it_is_cached_fitted_on_and_evaluated_and_its_run_opens_without_it(module, zoo, scan, tmp_path):
    run, options = tmp_path / "run", {"methods": f"margin,{METHOD}", "trust_code": True}
    verdicts = scan(zoo / "manifest.csv", **options)
    first = pd.read_parquet(run / "features")
    assert first[f"{METHOD}.one_sided"].between(0.1, 1).all()
    assert verdicts.attrs["summary"]["evaluation"]["methods"][METHOD]["auc"] > 0.6
    scan(zoo / "manifest.csv", **options)
    assert pd.read_parquet(run / "features").seconds.equals(first.seconds)

    module.write_text(SOURCE.replace("FACTOR", "2"))
    verdicts = scan(zoo / "manifest.csv", **options)
    assert pd.read_parquet(run / "features")[f"{METHOD}.one_sided"].equals(2 * first[f"{METHOD}.one_sided"])
    module.unlink()
    assert stored_runs.report(run).verdict.tolist() == verdicts.verdict.tolist()
    assert METHOD in trojscan.evaluate(run)["methods"]


def test_it_needs_trust_unless_it_is_installed(module, entries, scan, tmp_path, monkeypatch):
    with pytest.raises(trojscan.TrojscanError, match="needs --trust-code"):
        scan(entries[0].uri, methods=f"margin,{METHOD}")
    with pytest.raises(trojscan.TrojscanError, match="not on Python's path"):
        scan(entries[0].uri, methods="margin,nowhere:measure", trust_code=True)
    (about := module.parents[1] / "own-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: own\nVersion: 1\n")
    (about / "entry_points.txt").write_text(f"[trojscan.methods]\nnoisy = {METHOD}\n")
    monkeypatch.setattr(table, "_installed", table._installed.__wrapped__)
    scan(entries[0].uri, methods="margin,noisy", method_options={"noisy.scale": "-1"})
    assert pd.read_parquet(tmp_path / "run" / "features")["noisy.one_sided"][0] < 0
