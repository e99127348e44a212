"""Readers and writers of external files: datasets, pair lists, checkpoints and downloads."""
