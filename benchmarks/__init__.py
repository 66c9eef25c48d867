"""Accuracy, speed and memory of the library and its peers. See ``docs/benchmarks.md``."""
