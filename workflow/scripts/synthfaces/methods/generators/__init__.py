"""Generators. Each subpackage is one method."""
