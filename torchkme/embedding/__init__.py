"""Distributions as vectors."""

__all__: list[str] = []
