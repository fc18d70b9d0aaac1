"""What a function returns, in a form that a notebook can show."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from rvbench.api.messages import with_keywords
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


@dataclass(frozen=True, kw_only=True)
class OneResult:
    clean_accuracy: float
    n: int
    warnings: list[Finding]
    seconds: float

    @classmethod
    def of(cls, record: Mapping[str, Any], **others: Any) -> Self:
        """With the record's value for each field that is not among the `others`."""
        same: Any = {each.name: record[each.name] for each in fields(cls) if each.name in record}
        warnings = [Finding(each["code"], with_keywords(each["message"])) for each in record["warnings"]]
        return cls(**same | {"warnings": warnings} | others)

    def _html(self, heading: str, figure: str) -> str:
        from rvbench.reports.display import html_list
        from rvbench.reports.tables import Table, percent

        row = [str(self.n), percent(self.clean_accuracy), figure]
        table = Table("With 95% intervals.", ["n", "clean %", heading], [row])
        return table.html() + html_list([f"Warning ({each.code}): {each.message}" for each in self.warnings])
