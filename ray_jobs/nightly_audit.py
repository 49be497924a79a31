"""Audits a zoo into the same run folder every night, so that only what changed is measured.

The built-in detector keeps verdicts from drifting as labels are added; a later --detector overrides it.

ray job submit --working-dir ray_jobs -- python nightly_audit.py s3://BUCKET/zoo --out s3://BUCKET/runs/nightly
"""

from trojscan.cluster_job import scan_on_this_cluster

if __name__ == "__main__":
    scan_on_this_cluster("--detector", "builtin")
