"""The figures of the report, from the profile `medium`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean

from page_parts.stores import archive, table_of
from rvbench.papers.cells import ALL_CLEAN, TableCell
from rvbench.papers.claims import difference
from rvbench.papers.experiment import load_papers
from rvbench.papers.results import Results, Value
from rvbench.reports.tables import DASH, percent


@cache
def _results(name: str, profile: str = "medium") -> Results:
    (paper,) = load_papers(name)
    return Results(archive(), paper, next(scale for scale in archive().scales(paper) if scale.profile == profile))


def _cells(results: Results, table: str, method: str, column: str) -> list[TableCell]:
    """One for each training seed."""
    cells = results.paper.exhibits[f"Table {table}"].cells(results.scale)
    return [cell for cell in cells if (cell.method, cell.column) == (method, column)]


def _values(results: Results, table: str, method: str, column: str, is_worst: bool = False) -> list[Value]:
    """A worst case is that of the column's threat."""
    everything, values = results.paper.exhibits[f"Table {table}"].cells(results.scale), []
    for cell in _cells(results, table, method, column):
        alike = [each for each in everything if (each.row, each.spec.strongest) == (cell.row, cell.spec.strongest)]
        if not (value := results.worst_case(alike) if is_worst else results.under_protocol(cell.spec)):
            raise LookupError(f"The report needs {cell.row}, {column} of Table {table}, which is not stored.")
        values.append(value)
    return values


def _mean(values: Sequence[Value]) -> str:
    return percent(fmean(value.share for value in values if value.share is not None))


def _figure(value: Value | None) -> str:
    return percent(value.share, value.interval) if value and value.share is not None else DASH


def _published(results: Results, table: str, method: str, column: str) -> str:
    spec = _cells(results, table, method, column)[0].spec
    settings = tuple(each for each in spec.settings if each[0] != "train_seed")
    printed = replace(spec, settings=settings, kind="clean" if spec.kind == ALL_CLEAN else spec.kind)
    return str(results.paper.published_by_spec.get(printed, ""))


def worst(defense: str) -> str:
    paper, *cell = {
        "mae_ens": ("mae", "2", "Masked ensemble", "PF-A3 8/255"),
        "fat": ("mae", "2", "FAT", "PF-A3 8/255"),
        "robust_start": ("mae", "control", "Ensemble from FAT", "cascade"),
        "acn": ("acn", "seeds", "ACN", "PGD 0.03"),
        "vanilla": ("acn", "seeds", "Vanilla", "PGD 0.03"),
    }[defense]
    return _mean(_values(_results(paper), cell[0], cell[1], cell[2], is_worst=True))


def on_a_gpu(kind: str) -> str:
    cell = {"clean": ("2", "Masked ensemble", "Standard"), "robust": ("scoring", "cascade", "Robust accuracy")}[kind]
    return _mean(_values(_results("mae", "gpu"), *cell))


def _counted(figures: dict[str, list[Value]]) -> dict[str, str]:
    return {f"{name}, n = {value.n:,}": _figure(value) for name, (value,) in figures.items()}


def classifiers() -> str:
    results, rows = _results("mae"), []
    for method in (row["label"] for row in results.paper.exhibits["Table 2"].rows):
        clean, attacked = ("2", method, "Standard"), ("2", method, "PF-A3 8/255")
        figures = {"Clean": _values(results, *clean), "PF-A3": _values(results, *attacked)}
        figures["Worst case"] = _values(results, *attacked, is_worst=True)
        published = {"Published clean": _published(results, *clean), "Published PF-A3": _published(results, *attacked)}
        rows.append({"Method": method} | _counted(figures) | published)
    return table_of(rows)


def control() -> str:
    results, rows = _results("mae"), []
    (start,) = _values(results, "control", "FAT", "cascade")
    for method in ("FAT", "FAT, masked", "Ensemble from FAT"):
        clean, robust = (_values(results, "control", method, column) for column in ("Standard", "cascade"))
        change = DASH if method == "FAT" else percent(*difference([(robust[0], start)]))
        row = {"Model": method} | _counted({"Clean": clean, "cascade": robust}) | {"Change from FAT": change}
        unaware = results.under_protocol(_cells(results, "control", method, "AutoAttack")[0].spec)
        rows.append(row | {f"AutoAttack, n = {results.paper.plans['medium'].images['autoattack']}": _figure(unaware)})
    return table_of(rows)


def transferred() -> str:
    results, rows = _results("mae"), []
    for way in (row["label"] for row in results.paper.exhibits["Table scoring-transfer"].rows):
        values = {eps: _values(results, "scoring-transfer", way, eps)[0] for eps in ("4/255", "8/255")}
        rows.append({"Examples": way, "n": str(values["8/255"].n)} | {eps: _figure(v) for eps, v in values.items()})
    return table_of(rows)


def scoring() -> str:
    results = _results("mae")
    cells = results.paper.exhibits["Table scoring"].cells(results.scale)
    values = {cell.row: value for cell in cells if (value := results.under_protocol(cell.spec))}
    return table_of([{"Attack and scoring": way, "n": str(v.n), "Accuracy": _figure(v)} for way, v in values.items()])


def detectors() -> str:
    results, rows = _results("mae"), []
    for method in (row["label"] for row in results.paper.exhibits["Table 5"].rows):
        unaware = "5-seeds", method, "AutoAttack 4/255"
        row = {"Detector": method, "AutoAttack": _mean(_values(results, *unaware))}
        row["PF-A3"] = _mean(_values(results, "5-seeds", method, "PF-A3 4/255"))
        row["Worst case"] = _mean(_values(results, *unaware, is_worst=True))
        rows.append(row | {"Published AutoAttack": _published(results, *unaware) or DASH})
    return table_of(rows)


def ensembles() -> str:
    results, rows = _results("acn"), []
    for dataset, suffix, eps, small in (("Fashion-MNIST", "", 0.1, 0.03), ("CIFAR-10", "-cifar10", 0.031, 0.01)):
        plain, acn, gap = {"Ensemble": f"Plain, {dataset}"}, {"Ensemble": f"ACN, {dataset}"}, {"Ensemble": "Difference"}
        for heading, table, column, is_worst in (
            ("Clean", "seeds", "Clean", False),
            ("FGSM", "seeds", f"FGSM {eps}", False),
            ("FGSM on mean logits", "masking", f"Log-odds FGSM {eps}, mean logits", False),
            ("PGD, small radius", "seeds", f"PGD {small}", False),
            ("Worst case, small radius", "seeds", f"PGD {small}", True),
            ("Transfer", "seeds", f"Transfer, FGSM {eps}", False),
        ):
            sides = []
            for row, method in ((acn, "ACN"), (plain, "Vanilla")):
                sides.append(_values(results, table + suffix, method, column, is_worst))
                published = "" if is_worst else _published(results, table + suffix, method, column)
                row[heading] = _mean(sides[-1]) + f" ({published})" * bool(published)
            gap[heading] = percent(*difference(list(zip(*sides, strict=True))))
        rows += [plain, acn, gap]
    return table_of(rows)
