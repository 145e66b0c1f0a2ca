"""Pieces without a radial factor: the field is the total weight of a point's class."""

from collections.abc import Mapping, Sequence

import numpy as np

from torchkme._backends.routes import costs
from torchkme._backends.routes.base import Request, Route
from torchkme._backends.routes.operands import Array, Operands
from torchkme._backends.routes.pieces import Cloud


class ClassTotals(Route):
    def __init__(self, operands: Operands, request: Request, budget: float) -> None:
        super().__init__(operands, request, budget)
        if not request.radials:
            entries = sum(
                operands.rows(cloud.anchor) * operands.columns(cloud) for cloud in (*request.sources, *request.targets)
            )
            labelled = sum(operands.rows(site.anchor) for site in request.sites if site.labels)
            self.cost = costs.class_totals(operands.batch * entries * request.columns, operands.batch * labelled)

    def load(self, sources: Sequence[Cloud]) -> None:
        self.totals = {source: self._totals(source) for source in sources}

    def read(
        self, target: Cloud, shares: Mapping[Cloud, Array], values: bool, slopes: bool
    ) -> tuple[Array | None, Array | None]:
        classes, field = self.operands.classes(target), 0
        for source, share in shares.items():
            field = field + self.totals[source] * share[:, None, None]
        if classes is None:
            return np.repeat(field, self.operands.rows(target.anchor), 1), None
        return np.take_along_axis(np.asarray(field), classes.astype(np.int64), 1), None

    def _totals(self, source: Cloud) -> Array:
        """(batch, classes, columns)."""
        weights, classes = self.operands.weights(source.weights), self.operands.classes(source)
        weights = np.ones((1, self.operands.rows(source.anchor), 1)) if weights is None else weights
        if classes is None:
            return weights.sum(1, np.float64, keepdims=True)
        batch, count, columns = max(len(weights), len(classes)), self.operands.class_count(source), weights.shape[2]
        bins = (np.arange(batch)[:, None, None] * count + classes.astype(np.int64)) * columns + np.arange(columns)
        totals = np.bincount(bins.ravel(), np.broadcast_to(weights, bins.shape).ravel(), batch * count * columns)
        return totals.reshape(batch, count, columns)
