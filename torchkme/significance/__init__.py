"""Tests and bounds."""

__all__: list[str] = []
