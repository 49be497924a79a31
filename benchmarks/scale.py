"""Orchestration at scale: thousands of tiny distinct models with a method that costs almost nothing."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from PIL import Image
from torch import nn

# Runs in a process of its own, so that the peak memory is the driver's alone.
DRIVER = """
import json, re, sys, time, trojscan.jobs.scan as pipeline
options, spans = json.loads(sys.argv[1]), {}
def timed(name):
    work = getattr(pipeline, name)
    def run(*arguments):
        started = time.perf_counter()
        result = work(*arguments)
        spans[name] = time.perf_counter() - started
        return result
    setattr(pipeline, name, run)
timed("measure_zoo"), timed("publish")
pipeline.scan(**options)
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
print(json.dumps(spans | {"ray": "ray" in sys.modules, "peak_mb": peak}))
"""


def drive(**options) -> dict:
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", DRIVER, json.dumps(options, default=str)])
    return json.loads(output.splitlines()[-1]) | {"wall": time.perf_counter() - started}


def write_zoo(folder: Path, count: int) -> None:
    (folder / "examples").mkdir(parents=True)
    for index in range(8):
        Image.fromarray(torch.randint(256, (4, 4), dtype=torch.uint8).numpy()).save(
            folder / "examples" / f"{index}.png"
        )
    for index in range(count):
        torch.save(nn.Sequential(nn.Flatten(), nn.Linear(16, 10, bias=False)), folder / f"{index}.pt")


def tiny_models(count: int, work: Path, workers: int) -> None:
    write_zoo(zoo := work / f"zoo{count}", count)
    run = work / f"run{count}"
    options = {"zoo": zoo, "out": run, "examples": zoo / "examples", "mean": 0.5, "methods": "head", "workers": workers}
    first, again = drive(**options), drive(**options)
    inside = pd.read_parquet(run / "features").seconds.sum()
    overhead = 1000 * (first["measure_zoo"] - inside / workers) / count
    print(f"{count} models: {first['wall']:.0f} s, driver peak {first['peak_mb']:.0f} MB")
    print(f"  outside measuring, with Ray's start: {overhead:.1f} ms a model")
    print(f"  report: {first['publish']:.1f} s, {(run / 'report.html').stat().st_size / 1e6:.1f} MB")
    print(f"  unchanged audit: {again['wall']:.1f} s, Ray imported: {again['ray']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="*", default=[1000, 10_000])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--real", help="a manifest to scan with one worker and with two")
    parser.add_argument("--work", type=Path, help="default: a temporary folder")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.work or Path(scratch)
        for count in arguments.counts:
            tiny_models(count, work, arguments.workers)
        if arguments.real:
            one, two = (drive(zoo=arguments.real, out=work / f"real{n}", detector="builtin", workers=n) for n in (1, 2))
            print(f"1 worker {one['wall']:.0f} s, 2 {two['wall']:.0f} s: {one['wall'] / two['wall']:.2f}x")


if __name__ == "__main__":
    main()
