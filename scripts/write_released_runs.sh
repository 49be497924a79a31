#!/usr/bin/env bash
# Writes tests/run/released/format-N.tar.xz with a released trojscan, which must be the one that PYTHON imports.
# Usage: PYTHON=... scripts/write_released_runs.sh SCRATCH_FOLDER ARCHIVE
set -euo pipefail
archive=$(realpath -m "$2")
mkdir -p "$1" && cd "$1"
trojscan() { "$PYTHON" -m trojscan "$@" || test $? -ne 2; }

trojscan zoo --out zoo --models 24 --families mlp --attacks patch:all_to_one --images-seen 10000 --workers 0
{ head -n 3 zoo/manifest.csv; echo missing,models/missing.pt; } > zoo/few.csv
trojscan scan zoo/few.csv --out builtin --workers 0
trojscan acknowledge builtin s0-0001 --note "a known test model"
trojscan scan zoo/manifest.csv --out fitted --workers 0 --effort quick --methods head,margin
trojscan scan zoo/few.csv --out given --workers 0 --detector fitted/detector.json
for run in builtin fitted; do trojscan evaluate $run --json > $run.json; done
tar --create --xz --file "$archive" --owner=0 --group=0 --exclude=report.html \
    builtin fitted given builtin.json fitted.json zoo/few.csv zoo/examples zoo/models/s0-000[01].pt
