"""Results as a notebook shows them."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from rvbench.core.errors import Finding


class Records(list[Any]):
    """A list that is shown as the tables of its command."""

    def _repr_html_(self) -> str | None:
        from rvbench.reports.display import tables_of
        from rvbench.reports.remarks import remark_lines

        tables = tables_of(self)
        return "".join(table.html() for table in tables) + _listed(remark_lines(self)) if tables else None

    def __reduce__(self) -> tuple:
        """It is saved as a plain list, so that the file opens without rvbench."""
        return list, (), None, iter(self)


def figures_html(figures: Mapping[str, str], warnings: Sequence[Finding]) -> str:
    from rvbench.reports.tables import Table

    table = Table("With 95% intervals.", list(figures), [list(figures.values())])
    return table.html() + _listed([f"Warning ({each.code}): {each.message}" for each in warnings])


def _listed(lines: Sequence[str]) -> str:
    return "<ul>" + "".join(f"<li>{escape(line)}</li>" for line in lines) + "</ul>" if lines else ""
