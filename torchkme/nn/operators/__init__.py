"""Operator layers."""

__all__: list[str] = []
