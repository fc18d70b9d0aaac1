"""The figures of acn.toml."""

from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rvbench.core.radius import format_eps
from rvbench.papers.drawing import Observed, error_bars, name_places, neighbour_agreement, panels
from rvbench.papers.experiment import Exhibit
from rvbench.papers.results import Results
from rvbench.records.statistics import accuracy_interval

CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def history(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    axes = panels(figure, 1, 1, 8, 3.6)[0, 0]
    for cell, record in observed:
        n = record["n"]
        (line,) = axes.plot(record["epochs"], 100 * np.array(record["accuracy"]), marker="o", ms=3, label=cell.row)
        low, high = 100 * np.array([accuracy_interval(share, n) for share in record["accuracy"]]).T
        axes.fill_between(record["epochs"], low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    for cell, printed in results.paper.published(results.paper.exhibits["Table 2"]).items():
        if (cell.spec.dataset, cell.spec.attack) == (observed[0][0].spec.dataset, "fgsm"):
            axes.axhline(printed, color="black", ls="--", lw=1)
            axes.annotate(
                f"published on test images: {cell.row}, {printed}",
                (0.01, printed + 0.7),
                xycoords=("axes fraction", "data"),
                fontsize=8,
            )
    axes.set(xlabel="epoch", ylabel="validation accuracy under FGSM (%)", ylim=(0, 1.08 * axes.get_ylim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    return f"Linf {format_eps(observed[0][1]['eps'])}, one seed, with 95% intervals for the {n} validation images."


def losses(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    left, right = panels(figure, 1, 2, 4.8, 3.2)[0]
    for cell, record in observed:
        curves = record.get("curves", defaultdict(list))
        label = cell.row if curves else f"{cell.row}: not recorded"
        for axes, name in ((left, "classification_loss"), (right, "contrastive_loss")):
            (line,) = axes.plot(curves["epoch"], curves[name], lw=1.2, label=label)
            if "kept_epoch" in record:
                axes.axvline(record["kept_epoch"], color=line.get_color(), ls=":", lw=1)
    left.set(xlabel="epoch", ylabel="L_c", yscale="log")
    right.set(xlabel="epoch", ylabel="L_cont", ylim=(0, None))
    right.legend(fontsize=8, loc="lower right")
    return (
        "Means over each epoch. The diversity loss acts once L_c nears zero, and L_cont then rises. "
        "A dotted line marks the epoch whose weights were kept."
    )


def transfer(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    columns: dict[str, list] = defaultdict(list)
    for cell, record in observed:
        columns[cell.column].append((cell, 100 * np.array(record["matrix"])))
    for axes, (name, entries) in zip(panels(figure, 1, len(columns), 4.8, 3.4)[0], columns.items(), strict=True):
        places, specs = np.arange(len(entries)), [cell.spec for cell, _ in entries]
        pairs = np.array([matrix[~np.eye(len(matrix), dtype=bool)] for _, matrix in entries])
        axes.plot(
            np.repeat(places - 0.15, pairs.shape[1]), pairs.ravel(), "_", color="grey", label="one pair of members"
        )
        means = list(map(results.under_protocol, specs))  # the table's own, since another sum can round the other way
        error_bars(axes, places, means, ls="", label="measured mean, 95% interval")
        for place, mean in zip(places, means, strict=True):
            assert mean and mean.share is not None
            share = 100 * mean.share
            axes.annotate(f"{share:.1f}", (place + 0.08, share), va="center", fontsize=8, color="C0")
        if printed := [
            (place, value) for place, spec in enumerate(specs) if (value := results.paper.published_by_spec.get(spec))
        ]:
            axes.plot(*zip(*printed, strict=True), "D", mfc="none", color="black", label="published mean")
        name_places(axes, [cell.row for cell, _ in entries], name)
    figure.axes[0].set_ylabel("accuracy on another member's examples (%)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=8)
    radii = dict.fromkeys(f"{format_eps(cell.spec.eps)} on {cell.spec.dataset}" for cell, _ in observed)
    return f"Linf {', '.join(radii)}, under the paper's protocol. Higher means less transfer."


def member_space(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    (cell, record), *_ = observed
    images, count = len(record["labels"]), len(record["features"])
    classes, members = np.resize(record["labels"], count), np.arange(count) // images
    names = {"class": CIFAR10 if cell.spec.dataset == "cifar10" else range(10), "member": range(1, members[-1] + 2)}
    order = np.random.default_rng(0).permutation(count)  # so that no member is painted over the others
    titles = {"features": "The members' features", "latents": "After the projector"}
    for row, kind, labels in zip(panels(figure, 2, 2, 4.8, 3.7), names, (classes, members), strict=True):
        for axes, (name, title) in zip(row, titles.items(), strict=True):
            points = np.array(record[name])
            drawn = axes.scatter(*points[order].T, c=labels[order], cmap="tab10", vmin=-0.5, vmax=9.5, s=6)
            axes.set_title(f"{title}, by {kind}: {neighbour_agreement(points, labels):.0%}", fontsize=9)
            axes.set(xticks=[], yticks=[])
        keys, texts = drawn.legend_elements(num=None)[0], [str(names[kind][each]) for each in np.unique(labels)]
        axes.legend(keys, texts, title=kind, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    return (
        f"{images} test images for each member. Each title gives the share of points whose nearest neighbour has "
        "their colour."
    )
