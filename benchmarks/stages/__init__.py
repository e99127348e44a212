"""One module per timed stage. Each defines:

- `create_benchmark(fixtures, count)`, which returns the `timing.StageBenchmark` for `count` items;
- `INPUT_SIZES`, the values of `count`;
- `TARGET_RATIO`, the intended ratio of the library's throughput to that of the first baseline.
"""
