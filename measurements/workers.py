"""Two workers against one single-threaded worker, and bookkeeping's share of a run. Needs two idle cores.

python measurements/workers.py [--steps 140]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import torch

from rvbench import run


def command(steps: int, workers: int, threads: int | None) -> tuple[float, float]:
    """Seconds of the whole command, start-up included, and its figure."""
    flags = ["--defense=standard", "--attack=pgd", "--eps=2/255", "--n=2000", f"--set=steps={steps}", "--device=cpu"]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
    with tempfile.TemporaryDirectory() as results:
        flags += [f"--workers={workers}", f"--results={results}", "--json"]
        line = [sys.executable, "-m", "rvbench", "run", *flags]
        started = time.perf_counter()
        output = subprocess.run(line, env=environment, check=True, capture_output=True).stdout
        return time.perf_counter() - started, json.loads(output)[0]["robust_accuracy"]


def bookkeeping(steps: int) -> float:
    """The share of a run that is not attacking or judging: loading, inspection, clean scores, hashes and the store."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as results:
        started = time.perf_counter()
        (record,) = run("standard", "pgd", "2/255", n=2000, settings={"steps": steps}, device="cpu", results=results)
        return 1 - record["seconds"] / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=140)
    steps = parser.parse_args().steps
    print(f"standard on fashion-mini, PGD-{steps}, n = 2000 in 8 shards; torch {torch.__version__}")
    one, accuracy = command(steps, 1, 1)
    print(f"one worker, one thread:       {one:6.1f} s")
    two, same = command(steps, 2, 1)
    assert same == accuracy
    print(f"two workers, one thread each: {two:6.1f} s, {one / two:.2f} times as fast (aim: 1.7)")
    default, _ = command(steps, 2, None)
    print(f"two workers, default threads: {default:6.1f} s, {one / default:.2f} times as fast")
    print(f"bookkeeping, in one process:  {bookkeeping(steps):8.1%} of the run, imports aside (aim: under 5%)")


if __name__ == "__main__":
    main()
