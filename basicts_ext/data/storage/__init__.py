"""Data set directories, and downloads of the benchmarks."""
