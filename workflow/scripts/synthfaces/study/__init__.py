"""A study's config, its dependency graph, its jobs, and every path under `results/`."""
