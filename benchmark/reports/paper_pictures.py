"""A paper's figures of images and of embeddings. Each gives a number for the difference that it is meant to show."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from rvbench.core.radius import format_eps
from rvbench.papers.cells import TableCell
from rvbench.papers.experiment import Exhibit
from rvbench.papers.results import Results
from rvbench.records.schema import Json

Observed = Sequence[tuple[TableCell, Json]]

GREY = 128  # a hidden pixel, and the zero of a saliency map
CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def panels(figure: Figure, rows: int, columns: int, width: float, height: float) -> np.ndarray:
    figure.set_size_inches(max(6.5, width * columns), height * rows + 0.7)
    return figure.subplots(rows, columns, squeeze=False)


def _pictures(stored: Json) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(stored["hex"]), np.uint8).reshape(stored["shape"]).transpose(0, 2, 3, 1)


def _gallery(figure: Figure, columns: dict[str, np.ndarray]) -> None:
    grid = panels(figure, len(next(iter(columns.values()))), len(columns), 1.6, 1.45)
    for column, (title, pictures) in zip(grid.T, columns.items(), strict=True):
        column[0].set_title(title, fontsize=8)
        for axes, picture in zip(column, pictures, strict=True):
            axes.imshow(picture, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            axes.set(xticks=[], yticks=[])


def saliency(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    record = observed[0][1]
    titles = {"images": "image", "grad_cam": "Guided Grad-CAM", "backpropagation": "guided backpropagation"}
    empty, left_out = (_pictures(record["grad_cam"]) == GREY).all((1, 2, 3)), ""
    if empty.mean() >= 0.5:
        del titles["grad_cam"]
        left_out = (
            f" Guided Grad-CAM is left out, because its ReLU leaves {empty.sum()} of its {len(empty)} maps empty."
        )
    _gallery(
        figure,
        {
            f"{side}:\n{titles[name]}": np.split(_pictures(record[name]), 2)[i]
            for name in titles
            for i, side in enumerate(("clean", "adversarial"))
        },
    )
    alike = np.corrcoef(_pictures(record["backpropagation"]).reshape(2, -1))[0, 1]
    return (
        f"Maps of the guide, each scaled on its own. The examples are Eq. 3's, at Linf {format_eps(record['eps'])}. "
        f"The clean and adversarial backpropagation maps correlate at {alike:.2f}.{left_out}"
    )


def reconstruction(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    first = observed[0][1]
    columns = {"adversarial": _pictures(first["images"]), "masked": _pictures(first["masked"])}
    for cell, record in observed:
        restored, hidden = _pictures(record["restored"]), _pictures(record["masked"]) == GREY
        error = np.sqrt(np.square(restored.astype(float) - _pictures(record["images"]))[hidden].mean())
        columns[f"{cell.row}\nerror {error:.1f}"] = restored
    _gallery(figure, columns)
    return (
        f"The examples are Eq. 3's, at Linf {format_eps(first['eps'])}. Visible patches are shown as they came. The "
        f"error is the root mean square over the hidden pixels of these {len(restored)} images, in levels out of 255."
    )


def neighbour_agreement(points: np.ndarray, labels: np.ndarray) -> float:
    """The share of the points whose nearest other point has their label."""
    _, nearest = KDTree(points).query(points, 2)
    other = np.where(nearest[:, 0] == np.arange(len(points)), nearest[:, 1], nearest[:, 0])
    return float((labels[other.clip(max=len(points) - 1)] == labels).mean())


def detector_space(figure: Figure, results: Results, exhibit: Exhibit, observed: Observed) -> str:
    for axes, (cell, record) in zip(panels(figure, 1, len(observed), 3, 3.2)[0], observed, strict=True):
        points = np.array(record["points"])
        is_clean = np.arange(len(points)) < record["clean"]
        for name, rows, marker in (("clean", is_clean, "o"), ("adversarial", ~is_clean, "^")):
            axes.scatter(*points[rows].T, s=10, marker=marker, alpha=0.7, label=f"{rows.sum()} {name}")
        axes.set_title(f"{cell.row}, {cell.column}: {neighbour_agreement(points, is_clean):.0%}", fontsize=9)
        axes.set(xticks=[], yticks=[])
        axes.legend(fontsize=7, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)
    return (
        f"Examples that fool the undefended classifier at Linf {format_eps(observed[0][0].spec.eps)}. Each title gives "
        "the share of points whose nearest neighbour is of their own kind, which is about 50% where the kinds mix."
    )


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
