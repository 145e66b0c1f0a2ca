"""Kernels on pairs."""

__all__: list[str] = []
