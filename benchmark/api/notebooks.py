"""Results as a notebook shows them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rvbench.core.errors import Finding


class Records(list[Any]):
    """A list that is shown as the tables of its command."""

    def __init__(self, records: Iterable[Any], command: str, *, dry_run: bool) -> None:
        super().__init__(records)
        self._command, self._dry_run = command, dry_run

    def _repr_html_(self) -> str | None:
        from rvbench.reports.display import html_of, kind_of

        return html_of(kind_of(self._command, dry_run=self._dry_run), self)

    def __reduce__(self) -> tuple:
        """It is saved as a plain list, so that the file opens without rvbench."""
        return list, (), None, iter(self)


def figures_html(figures: Mapping[str, str], warnings: Sequence[Finding]) -> str:
    from rvbench.reports.display import html_list
    from rvbench.reports.tables import Table

    table = Table("With 95% intervals.", list(figures), [list(figures.values())])
    return table.html() + html_list([f"Warning ({each.code}): {each.message}" for each in warnings])
