"""What the scripts in ray_jobs/ share."""

import os
import sys

from trojscan.cli import main


def scan_on_this_cluster(*fixed: str) -> None:
    """`trojscan scan` with this script's arguments, on the cluster that it was submitted to, if any."""
    # `ray job submit` sets the variable; `ray submit` runs on a head node, where the launcher left this file.
    on_head = os.path.exists(os.path.expanduser("~/ray_bootstrap_config.yaml"))
    address = os.environ.get("RAY_ADDRESS") or ("auto" if on_head else None)
    try:
        main(["scan", *(["--address", address] if address else []), *fixed, *sys.argv[1:]])
    except SystemExit as end:
        if address:  # both of Ray's commands exit with 1 for any status but 0
            print(f"trojscan scan ended with status {end.code}", flush=True)
        raise
