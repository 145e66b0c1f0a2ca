"""User-defined kernels."""

__all__: list[str] = []
