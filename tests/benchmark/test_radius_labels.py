"""Radii are shown as they are typed."""

from itertools import pairwise

import numpy as np
import pytest

from helpers import cli_json, linear_problem
from rvbench.core.radius import format_eps, parse_number
from rvbench.records.summaries import changes_label
from rvbench.reports import plot_style


@pytest.mark.parametrize("text", ["0.5/255", "0.1/255", "0.125/255", "12.5/255", "8/255", "1/7", "0.0002", "0.03125"])
def test_a_radius_is_printed_as_it_was_typed(text):
    assert format_eps(parse_number(text)) == text


def test_a_radius_that_is_only_near_a_fraction_keeps_its_digits():
    assert [format_eps(eps) for eps in (0.00196078, 0.0313725508749)] == ["0.00196078", "0.0313725508749"]


def test_a_setting_in_levels_is_printed_in_levels():
    assert changes_label({"train_eps": 0.5 / 255, "weight": 1.0}) == "train_eps=0.5/255, weight=1.0"


@pytest.mark.parametrize("command", ["run", "certify"])
@pytest.mark.parametrize("levels", [(0.25, 0.5, 0.75, 1), (0.1, 0.25, 0.5, 1, 2, 4, 8), (0.5, 1)])
def test_the_labels_of_a_plot_do_not_touch(command, levels, monkeypatch):
    (_, x, y), figures = linear_problem(n=4), []
    np.savez("set.npz", x=x.numpy(), y=y.numpy())
    monkeypatch.setattr(plot_style, "save_figure", lambda figure, *_, **__: figures.append(figure))
    radii = [f"{level}/255" for level in levels]
    cli_json(command, "--model", "helpers:Linear", "--dataset", "set.npz", "--eps", ",".join(radii), "--plot", "a.png")
    figures[0].draw_without_rendering()
    labels = figures[0].axes[0].get_xticklabels()
    assert set(radii[-2:]) <= {label.get_text() for label in labels} <= {"0", *radii}
    assert all(one.get_window_extent().x1 < other.get_window_extent().x0 for one, other in pairwise(labels))
