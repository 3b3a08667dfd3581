"""Group spans into the rows of a view."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from spanbench.analysis.trace.columns import ABSENT, Labels
from spanbench.analysis.trace.intervals import Floats, Ints, Mask, quantiles, sums
from spanbench.analysis.trace.span_tree import SpanTree
from spanbench.tracer.tree import NO_PARENT

MODEL = "(model)"
NO_LAYER = "(outside any layer)"
ROLE = "role"


class Rows:
    """The chosen spans, grouped into one row for each combination of the keys."""

    def __init__(self, tree: SpanTree, chosen: Mask, *keys: Ints) -> None:
        self._tree, self.spans = tree, np.flatnonzero(chosen)
        row = np.zeros(len(self.spans), dtype=np.int64)
        for key in keys:
            codes = key[self.spans] - ABSENT
            combined = row * (codes.max(initial=0) + 1) + codes
            _, first, row = np.unique(combined, return_index=True, return_inverse=True)
        self.row: Ints = row
        """The row that each of `spans` belongs to."""
        self.first: Ints = self.spans[first]
        """The first span of each row."""
        self.count = len(first)

    def sum(self, values: Floats | Mask) -> Floats:
        return sums(self.row, values[self.spans], self.count)

    def sum_if_any(self, values: Floats) -> Floats:
        """Return each row's sum, or NaN instead of 0 for a row that has no values."""
        total = self.sum(np.nan_to_num(values))
        return np.where(total > 0, total, np.nan)

    def max(self, values: Floats) -> Floats:
        largest = np.full(self.count, np.nan)
        np.fmax.at(largest, self.row, values[self.spans])
        return largest

    def quantile(self, values: Floats, fraction: float) -> Floats:
        known = ~np.isnan(values[self.spans])
        return quantiles(self.row[known], values[self.spans][known], self.count, fraction)

    def commonest(self, labels: Labels) -> list[str | None]:
        """Return each row's most frequent text, followed by the number of other texts in it."""
        codes, width = labels.codes[self.spans], max(len(labels.texts), 1)
        pairs, counts = np.unique((self.row * width + codes)[codes != ABSENT], return_counts=True)
        variety = np.bincount(pairs // width, minlength=self.count).tolist()
        code_of = dict(divmod(pair, width) for pair in pairs[np.argsort(counts)].tolist())
        return [
            labels.texts[code_of[row]] + (f" (+{kinds - 1} more)" if kinds > 1 else "")
            if kinds
            else None
            for row, kinds in enumerate(variety)
        ]

    def outermost(self) -> Mask:
        """Select the spans that have no ancestor in their own row, so that their totals add up."""
        tree = self._tree
        row_of = np.full(tree.count, ABSENT)
        row_of[self.spans] = self.row
        found: Mask = row_of != ABSENT
        next_above = tree.above(found)
        spans, above = self.spans, next_above[self.spans]
        while len(spans := spans[(inside := above != NO_PARENT)]):
            above = above[inside]
            same = row_of[above] == row_of[spans]
            found[spans[same]] = False
            spans, above = spans[~same], next_above[above[~same]]
        return found


def relabelled(labels: Labels, texts: Sequence[str], absent: str | None = None) -> Labels:
    """Replace each of the labels' texts with the one at the same position in `texts`.

    Texts that become equal are merged. Spans that had no text get `absent`.
    """
    distinct: dict[str, int] = {}
    codes = [distinct.setdefault(text, len(distinct)) for text in texts]
    codes.append(ABSENT if absent is None else distinct.setdefault(absent, len(distinct)))
    return Labels(np.array(codes)[labels.codes], list(distinct))


def inherited(labels: Labels, source: Ints) -> Labels:
    """Give each span the text of its `source` span, or none if it has no source."""
    return Labels(np.append(labels.codes, ABSENT)[source], labels.texts)


def layer_paths(tree: SpanTree, depth: int | None = None) -> Labels:
    """Return the path of the layer that each span is in, cut to its first `depth` parts."""
    paths = [".".join(path.split(".")[:depth]) or MODEL for path in tree.layer.texts]
    return relabelled(tree.layer, paths, NO_LAYER)


def as_roles(tree: SpanTree, paths: Labels) -> Labels:
    """Merge the layers of repeated blocks, by writing `*` for each number in their paths.

    A layer that has no twin keeps its path. So do the unlike steps of a sequence, such as `mlp.0`.
    """
    types, layers = tree.text_attribute("layer.type"), np.flatnonzero(tree.is_kind("layer"))
    codes, first = np.unique(tree.layer.codes[layers], return_index=True)
    type_of = {
        tree.layer.texts[code]: kind
        for code, kind in zip(codes, types.codes[layers[first]], strict=True)
        if code != ABSENT
    }
    step_types = defaultdict(set)
    for path, kind in type_of.items():
        parent, _, last = path.rpartition(".")
        if last.isdecimal():
            step_types[parent].add(kind)

    def role(path: str) -> str:
        parts = ["*" if part.isdecimal() else part for part in path.split(".")]
        parent, _, last = path.rpartition(".")
        return ".".join([*parts[:-1], last] if len(step_types[parent]) > 1 else parts)

    roles = [role(path) for path in paths.texts]
    counts = Counter(roles)
    merged = [new if counts[new] > 1 else old for old, new in zip(paths.texts, roles, strict=True)]
    return relabelled(paths, merged)
