"""Streams."""

__all__: list[str] = []
