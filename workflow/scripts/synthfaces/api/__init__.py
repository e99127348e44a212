"""The Python interface: thin wrappers around the functions that the rules call."""
