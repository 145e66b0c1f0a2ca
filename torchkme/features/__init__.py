"""Finite feature maps."""

__all__: list[str] = []
