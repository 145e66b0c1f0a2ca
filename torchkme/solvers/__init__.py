"""Solvers."""

__all__: list[str] = []
