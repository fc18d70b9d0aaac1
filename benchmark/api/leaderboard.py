from pathlib import Path

from rvbench.api.keywords import Location, public
from rvbench.core.errors import UserError
from rvbench.core.progress import say
from rvbench.core.radius import parse_eps, parse_norm
from rvbench.records.certificates import with_certificates
from rvbench.records.ranking import ranked_rows
from rvbench.records.schema import LeaderboardRow, RankedRow
from rvbench.records.store import Store
from rvbench.records.summaries import public_fields


def stored_rows(results: Location, dataset: str | None, norm: str | None, eps: str | float | None) -> list[RankedRow]:
    wanted = {"dataset": dataset, "norm": norm and parse_norm(norm)}
    filters = {**wanted, "eps": None if eps is None else parse_eps(eps, norm or "l2")}
    store = Store(Path(results).expanduser())
    runs = list(store.all("runs"))
    if not runs:
        raise UserError(f"There are no results in {results}. Make some with `rvbench run`, or give --results DIR.")
    runs = [run for run in runs if all(value is None or run[name] == value for name, value in filters.items())]
    if not runs:
        raise UserError(f"No result in {results} has that dataset, norm and radius. Leave the filters out to see all.")
    return with_certificates(ranked_rows(runs), store)


@public
def leaderboard(
    results: Location,
    *,
    dataset: str | None = None,
    norm: str | None = None,
    eps: str | float | None = None,
    html: Location | None = None,
) -> list[LeaderboardRow]:
    """The stored runs, ranked by worst case within each set of images and threat. `html` is a folder for a page."""
    store = Store(Path(results).expanduser())
    is_empty = bool(html) and next(store.all("runs"), None) is None
    rows = [] if is_empty else stored_rows(results, dataset, norm, eps)
    if is_empty:
        say(f"There are no results in {results}, so the page only says how to make some.")
    if html:
        from rvbench.reports.leaderboard_page import write_page

        write_page(rows, store, Path(html).expanduser() / "index.html")
    return [public_fields(row) for row in rows]
