"""Run folders made from the stored records of a real scan, so that a test need not measure anything."""

import hashlib
import shutil
from dataclasses import replace

import pandas as pd

from trojscan.jobs import stored_runs
from trojscan.report.history import new_audit_name
from trojscan.run.description import RunDescription
from trojscan.run.records import Measurement, ModelRecord
from trojscan.run.store import FeatureStore


def unscanned(name, cause, read=True):
    sha256 = hashlib.sha256(name.encode()).hexdigest() if read else None
    return ModelRecord(
        name, f"/zoo/{name}", sha256=sha256, measurement=Measurement(cause=cause, reason="Not this one.")
    )


class Copies:
    """A run folder without audits, judged by the detector that the scan fitted."""

    def __init__(self, scanned, run):
        self.run = shutil.copytree(scanned, run, ignore=shutil.ignore_patterns("audits", "triggers"))
        self.records = FeatureStore(str(run)).read()
        order = pd.read_parquet(run / "verdicts.parquet").probability.argsort()
        self._clear, self._flagged = self.records[order.iloc[0]], self.records[order.iloc[-1]]

    def _copy(self, record, name, changes):
        own = {"model_id": name, "label": None, "columns": {}, "sha256": hashlib.sha256(name.encode()).hexdigest()}
        return replace(record, **own | changes)

    def clear(self, name, **changes):
        return self._copy(self._clear, name, changes)

    def flagged(self, name, **changes):
        return self._copy(self._flagged, name, changes)

    def audit(self, records, **described):
        """As if a new scan had found these. The verdicts are indexed by model."""
        FeatureStore(str(self.run)).compact(records)
        described = {"audit": new_audit_name(), "models": len(records), "detector": "detector.json"} | described
        replace(RunDescription.load(str(self.run)), **described).save(str(self.run))
        return stored_runs.report(self.run).set_index("model_id")
