from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from rvbench.api.keywords import public
from rvbench.core.errors import UserError
from rvbench.core.outputs import require_replaceable
from rvbench.core.privacy import without_paths
from rvbench.core.progress import say
from rvbench.core.radius import parse_eps, parse_norm
from rvbench.options import Options
from rvbench.records.audits import with_audit_findings
from rvbench.records.certificates import with_certificates
from rvbench.records.naming import with_stored_names
from rvbench.records.ranking import ranked_rows
from rvbench.records.schema import LeaderboardRow, RankedRow, StoredRun
from rvbench.records.store import GOAL_KINDS, Store
from rvbench.records.summaries import public_fields


def stored_in(options: Options) -> Store:
    return Store(Path(options["results"] or "").expanduser())


def matching(store: Store, kinds: Sequence[str], options: Options) -> list[list[Any]]:
    """The records of each kind that pass the filters. There must be some."""
    norm, eps = options["norm"], cast(str | float | None, options["eps"])
    wanted = {"dataset": options["dataset"], "norm": norm and parse_norm(norm)}
    filters = {**wanted, "eps": None if eps is None else parse_eps(eps, norm or "l2")}
    stored = [list(store.all(kind)) for kind in kinds]
    has_others = any(next(store.all(kind), None) for kind in GOAL_KINDS)
    apart = " Targeted, 8-bit and black-box runs are never ranked; repeat their command to see them." * has_others
    if not any(stored):
        raise UserError(
            f"There are no results in {store.folder}. Make some with `rvbench run`, or give --results DIR.{apart}"
        )
    kept = [
        [each for each in records if all(value is None or each[name] == value for name, value in filters.items())]
        for records in stored
    ]
    if not any(kept):
        raise UserError(
            f"No result in {store.folder} has that dataset, norm and radius. Leave the filters out to see all.{apart}"
        )
    return kept


def rows_of(runs: Sequence[StoredRun], store: Store) -> list[RankedRow]:
    rows = with_stored_names(with_audit_findings(with_certificates(ranked_rows(runs), store), store), store)
    return without_paths(rows)  # an older store holds whole ones


@public("results")
def leaderboard(options: Options) -> list[LeaderboardRow]:
    """The stored runs, ranked by worst case within each set of images and threat."""
    store, html = stored_in(options), options["html"]
    page = Path(html, "index.html") if html else None
    if page:
        require_replaceable(page)
    is_empty = bool(html) and next(store.all("runs"), None) is None
    rows = [] if is_empty else rows_of(matching(store, ["runs"], options)[0], store)
    if is_empty:
        say(f"There are no results in {store.folder}, so the page only says how to make some.")
    if page:
        from rvbench.reports.leaderboard_page import write_page

        write_page(rows, store, page)
    return [public_fields(row) for row in rows]
