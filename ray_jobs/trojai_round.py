"""Scans the folder of a TrojAI round, then prints NIST's figures where the round has labels.

ray submit cluster.yaml ray_jobs/trojai_round.py -- s3://BUCKET/zoo/round4 --out s3://BUCKET/runs/round4
"""

import argparse
import sys

from trojscan.cli import main
from trojscan.cluster_job import scan_on_this_cluster

if __name__ == "__main__":
    try:
        scan_on_this_cluster()
    except SystemExit as end:
        # Half of a round is trojaned by design, so findings do not fail this job.
        if end.code == 2 or {"-h", "--help"} & set(sys.argv):
            raise
    parser = argparse.ArgumentParser()
    parser.add_argument("--out")
    main(["evaluate", parser.parse_known_args()[0].out, "--if-labelled"])
