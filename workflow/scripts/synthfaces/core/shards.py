"""Splits work into shards across jobs, and into prefetched batches within one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple


class Shard(NamedTuple):
    """Shard `shard_index` of `shard_count`, counted from 0. Shards are contiguous, ordered, and cover all rows."""

    shard_index: int = 0
    shard_count: int = 1

    def get_rows(self, length: int) -> range:
        """Return this shard's indices into a sequence of `length` items."""
        return range(length * self.shard_index // self.shard_count, length * (self.shard_index + 1) // self.shard_count)

    def select_items[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this shard's slice of `items`."""
        rows = self.get_rows(len(items))
        return items[rows.start : rows.stop]


SINGLE_SHARD = Shard()


def map_with_prefetch[Item, Result](
    pool: Executor, function: Callable[[Item], Result], batches: Iterable[Iterable[Item]]
) -> Iterator[list[Result]]:
    """Yield the results of `function` for each batch, while `pool` already processes the next batch."""
    pending = None
    for batch in batches:
        previous, pending = pending, pool.map(function, batch)
        if previous is not None:
            yield list(previous)
    if pending is not None:
        yield list(pending)
