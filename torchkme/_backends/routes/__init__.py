"""Reductions in linear time, for points with few columns. Each is taken only where it costs less than the sweep.

``pieces`` rewrites terms in one shape, a route in ``grid``, ``sorting`` or ``classes`` computes fields, and
``reductions`` assembles products and forms from those.
"""

from torchkme._backends.routes.router import Router, gate

__all__ = ["Router", "gate"]
