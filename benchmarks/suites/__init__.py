"""Each module here has a ``cases(device)`` that yields ``benchmarks.runner.Case``s."""
