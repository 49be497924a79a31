"""Scans a zoo. Takes the arguments of `trojscan scan`.

ray submit cluster.yaml ray_jobs/scan_zoo.py -- s3://BUCKET/zoo/manifest.csv --out s3://BUCKET/runs/first
"""

from trojscan.cluster_job import scan_on_this_cluster

if __name__ == "__main__":
    scan_on_this_cluster()
