"""Samplers: the dataset methods that make a face set from a generator."""
