"""Loaders for other projects' checkpoints. None of them executes code from a file."""
