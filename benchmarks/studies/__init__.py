"""Statistical studies, which count outcomes rather than time: ``python -m benchmarks.studies.<name>``."""
