"""The pages give the figures that were stored on a GPU."""

import json

from helpers import ROOT
from rvbench.records.store import Store
from rvbench.records.summaries import robust_outcomes

PAGE = (ROOT / "docs/gpu.md").read_text()
WRN, RATES = (json.loads((ROOT / f"results/timings/{name}.json").read_text()) for name in ("wrn", "rates"))


def test_the_attacks_times_and_verdicts():
    for each in (WRN["cascade"], WRN["autoattack"], WRN["pyautoattack"]):
        seconds, left = each["seconds"], each["left"][:250]
        assert f"| {each['n']:,} | {seconds:.1f} | {1000 * seconds / each['n']:.1f} | {left.count('1')} |" in PAGE
    ours, theirs = (WRN[name]["seconds"] / WRN[name]["n"] for name in ("cascade", "pyautoattack"))
    assert all(f"{theirs / ours:.0f} times faster" in text for text in (PAGE, (ROOT / "README.md").read_text()))


def test_the_verdicts_are_those_of_the_records():
    runs = [run for run in Store(ROOT / "results").all("runs") if (run["defense"], run["profile"]) == ("fat", "gpu")]
    verdicts = {run["attack"]: "".join(map(str, robust_outcomes(run).per_sample.astype(int))) for run in runs}
    assert verdicts == {name: WRN[name]["left"] for name in ("cascade", "autoattack")}


def test_the_rates_of_training():
    for label in RATES.keys() - {"hardware", "torch"}:
        plain, ours = RATES[label]["plain_ms"], RATES[label]["rvbench_ms"]
        assert f"| {RATES[label]['batch_size']} | {plain:.1f} | {ours:.1f} | {plain / ours:.1f} |" in PAGE
