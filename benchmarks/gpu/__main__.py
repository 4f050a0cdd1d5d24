"""Prints a table for each model, and fails if the systems' losses disagree."""

import argparse
import json
import math
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.models import MODELS
from benchmarks.gpu.systems import run_ddp, run_surefoot

SYSTEMS = {
    "DDP": run_ddp,
    "Surefoot": run_surefoot,
    "Surefoot, exact": partial(run_surefoot, exact=True),
}
_COMPARED_STEPS, _TOLERANCE = 3, 0.02  # runs in bfloat16 soon drift apart


def visible_gpus() -> list[str]:
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return (listed.split(",") if listed else [str(number) for number in range(count)])[:count]


def measure(model: str, gpus: list[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    print(f"\n| {model} | ms per step | of DDP's | peak MiB | of DDP's |\n{'| --- ' * 5}|")
    for name, run in SYSTEMS.items():
        with tempfile.TemporaryDirectory(prefix="surefoot-bench-") as folder:
            run(model, gpus, Path(folder))
            found[name] = own = json.loads(Path(folder, "figures.json").read_text())
        ddp, seconds, peak = found["DDP"], own["seconds"], own["peak_bytes"]
        print(
            f"| {name} | {seconds * 1000:.1f} | {seconds / ddp['seconds']:.2f} "
            f"| {peak >> 20} | {peak / ddp['peak_bytes']:.2f} |",
            flush=True,
        )
        pairs = zip(own["losses"][:_COMPARED_STEPS], ddp["losses"], strict=False)
        if not all(math.isclose(*pair, rel_tol=_TOLERANCE) for pair in pairs):
            raise SystemExit(f"The losses differ: {own['losses']}, and DDP's {ddp['losses']}.")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try it with tiny models, on two CPUs")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    options = parser.parse_args()
    # Two workers on one GPU would take turns on it, and that is all that would be measured.
    gpus = ["", ""] if options.cpu else visible_gpus()[:2]
    if not gpus:
        parser.error("torch finds no GPU; --cpu needs none")
    where = "the CPU" if options.cpu else torch.cuda.get_device_name()
    print(f"Workers: {len(gpus)}, on {where}, with torch {torch.__version__}")
    figures = {model: measure(model, gpus) for model in MODELS}
    if options.json:
        options.json.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
