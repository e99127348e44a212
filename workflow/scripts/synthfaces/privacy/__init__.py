"""The privacy audit of synthetic sets, the gate that acts on it, and the export of releases."""
