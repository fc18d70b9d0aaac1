"""Time and peak memory of cascade at n = 1,000 and 10,000, each in a process of its own. Linux only.

python tests/speed/growth.py --data-dir DIR_WITH_FASHION_MNIST
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile

from rvbench.catalogue.methods import recipe_for
from rvbench.data import open_dataset


def measure(n, data_dir):
    weights = recipe_for("pgd_at", open_dataset("fashion-mini"), "quick", {}).shipped_path
    with tempfile.TemporaryDirectory() as results:
        flags = f"--defense pgd_at --dataset fashion-mnist --eps 0.1 --n {n} --json".split()
        flags += ["--weights", weights, "--data-dir", data_dir, "--results", results]
        with subprocess.Popen([sys.executable, "-m", "rvbench", "run", *flags], stdout=subprocess.PIPE) as process:
            (record,) = json.load(process.stdout)
            megabytes = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
    print(f"n = {n:6}: {record['seconds']:6.1f} s, peak {megabytes:.0f} MB, robust {record['robust_accuracy']:.1%}")
    return record["seconds"], megabytes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", required=True)
    few, many = (measure(n, parser.parse_args().data_dir) for n in (1000, 10_000))
    print(f"ten times the images: {many[0] / few[0]:.1f} times the time, {many[1] / few[1]:.2f} times the memory")
