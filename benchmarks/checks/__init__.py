"""The checks that `gpu_check.py` runs. Each raises an AssertionError if it fails."""
