"""Find the declared views, and build them for a run."""

from functools import cache, cached_property
from importlib import import_module
from pkgutil import iter_modules

from spanbench.analysis import views as package
from spanbench.analysis.table import Table
from spanbench.analysis.tail.recorded import Recorded, read_recorded
from spanbench.analysis.trace.grouping import MODEL, NO_LAYER, ROLE
from spanbench.analysis.trace.span_tree import SpanTree
from spanbench.analysis.views.base import View, ViewRequest
from spanbench.errors import InputError, unknown_name
from spanbench.store.run_folder import Run

_NOT_VIEWS = ("base", "registry")
_READABLE_SHARE = 0.05


@cache
def all_views() -> dict[str, View]:
    """Return the `VIEW` of every module in this package, by name and in their declared order."""
    views: list[View] = [
        import_module(f"{package.__name__}.{module.name}").VIEW
        for module in iter_modules(package.__path__)
        if module.name not in _NOT_VIEWS
    ]
    return {view.name: view for view in sorted(views, key=lambda view: view.order)}


def all_groups() -> list[str]:
    return list(dict.fromkeys(group for view in all_views().values() for group in view.groups))


def find_view(name: str) -> View:
    """Return the view with this name or alias, in any letter case."""
    for view in all_views().values():
        if name.strip().lower() in (view.name, *view.aliases):
            return view
    raise InputError(unknown_name("view", name, all_views()))


def check_options(view: View, group: str | None, depth: int | None) -> str | None:
    """Refuse a `--group` or `--depth` that the view does not accept, and return the group."""
    group = next(iter(view.groups), None) if group is None else group.strip().lower()
    if group is not None and group not in view.groups:
        fix = f"choose from {', '.join(view.groups)}" if view.groups else "drop --group"
        raise InputError(f"--by {view.name} cannot be grouped by '{group}'; {fix}")
    if depth is not None and depth < 1:
        raise InputError("--depth: give 1 or more")
    if depth is not None and group not in view.depth_groups:
        if not view.depth_groups:
            raise InputError(f"--by {view.name} has no levels of nesting; drop --depth")
        raise InputError(
            f"--depth does not apply to --by {view.name} when it is grouped by {group}; "
            f"add --group {view.depth_groups[0]}"
        )
    return group


class RunViews:
    """The views of one run. The trace is read when it is first needed, and only once."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._tables: dict[tuple[str, str | None, int | None], Table] = {}

    def table(self, by: str, group: str | None = None, depth: int | None = None) -> Table:
        """Return a view's table. Raise `ViewUnavailableError` if the run lacks the data for it."""
        view = find_view(by)
        group = check_options(view, group, depth)
        if (key := (view.name, group, depth)) not in self._tables:
            self._tables[key] = view.build(
                ViewRequest(self.run, self.open_trace, group, depth, self.open_with_slowest)
            )
        return self._tables[key]

    def table_if_any(self, by: str, group: str | None = None) -> Table | None:
        """Return None if the data for the view is missing or damaged."""
        check_options(find_view(by), group, None)
        try:
            return self.table(by, group)
        except InputError:
            return None

    @cached_property
    def recorded(self) -> Recorded:
        """The scored pass's batches and counters."""
        return read_recorded(self.run)

    def roles_if_clearer(self, by: str) -> Table | None:
        """Return the view by role, if a role has a share worth reading and no single layer has."""
        roles, layers = self.table_if_any(by, ROLE), self.table_if_any(by)
        if roles is None or layers is None or len(roles.rows) == len(layers.rows):
            return None
        return roles if _largest_share(layers) < _READABLE_SHARE <= _largest_share(roles) else None

    def open_trace(self) -> SpanTree:
        return _raised(self._trace)

    def open_with_slowest(self) -> SpanTree:
        return _raised(self._with_slowest)

    @property
    def tree(self) -> SpanTree | None:
        """The trace's uniform sample, or None if the run has no trace that can be read."""
        return None if isinstance(self._trace, InputError) else self._trace

    @property
    def tree_with_slowest(self) -> SpanTree | None:
        """The uniform sample and the slowest queries. Take no share of time or median from it."""
        return None if isinstance(self._with_slowest, InputError) else self._with_slowest

    @property
    def trace_problem(self) -> str | None:
        """Why a traced run's trace cannot be read. The file is large, so it often gets lost."""
        return str(self._trace) if self.run.trace and self.tree is None else None

    @cached_property
    def _trace(self) -> SpanTree | InputError:
        return self._open(with_slowest=False)

    @cached_property
    def _with_slowest(self) -> SpanTree | InputError:
        is_sampled = self.run.trace and self.run.trace.is_sampled
        return self._open(with_slowest=True) if is_sampled else self._trace

    def _open(self, with_slowest: bool) -> SpanTree | InputError:
        try:
            return SpanTree.open(self.run, with_slowest)
        except InputError as error:
            return error


def _largest_share(table: Table) -> float:
    return max(row["share"] or 0 for row in table.rows if row["name"] not in (MODEL, NO_LAYER))


def _raised(opened: SpanTree | InputError) -> SpanTree:
    if isinstance(opened, InputError):
        raise opened
    return opened
