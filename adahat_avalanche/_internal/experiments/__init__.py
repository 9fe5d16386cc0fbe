"""Benchmarks, runs, sweeps and their stored results."""
