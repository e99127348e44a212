"""Readers of datasets and benchmarks. Formats are detected from file content."""
