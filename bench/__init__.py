"""Benchmarks. Each is also a script."""
