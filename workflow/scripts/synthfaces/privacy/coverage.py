"""Records which files of a dataset the audit searched, and lists the content that it cannot search."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from synthfaces.core.errors import UnusableImageError
from synthfaces.core.tables import Summary, write_csv, write_summary
from synthfaces.io.sources.files import Source, SourceFile
from synthfaces.io.sources.forgotten import is_file_forgotten, is_forgotten
from synthfaces.io.sources.inventory import InventoryItem, inspect_bytes, list_contents
from synthfaces.io.sources.text_tables import is_image_name
from synthfaces.privacy.gallery import (
    COVERAGE_FILE,
    DUPLICATES_FILE,
    UNSEARCHED_FILE,
)


def _read_items(file: SourceFile) -> list[InventoryItem]:
    try:
        return list(inspect_bytes(file.name, file.read()))
    except UnusableImageError as error:
        return [InventoryItem(file.name, problem=str(error))]


class SurveyCoverage:
    """Records which files of a dataset were searched, and why the others were not.

    The readers and the inventory give one image different names, so images are matched by the SHA-256 of their bytes.

    Args:
        source: The dataset's files, or None for a sampled set.
        forgotten: Digests of the names that `synthfaces forget` removed. Their files are skipped.
    """

    def __init__(self, source: Source | None, forgotten: Collection[str]) -> None:
        self.source, self.forgotten = source, forgotten
        self.searched_names: dict[bytes, list[str]] = defaultdict(list)
        self.inventory_names: dict[bytes, list[str]] = defaultdict(list)
        self.forgotten_digests: set[bytes] = set()
        self.forgotten_count = 0
        self.searched_identities: set[str] = set()
        # The reason by file name, for images and for other content.
        self.unsearched_images: dict[str, str] = {}
        self.unsearched_files: dict[str, str] = {}
        self.unresolved_identities: set[str] = set()
        self.undecodable_names: list[str] = []

    def register_image(self, name: str, data: bytes) -> bytes:
        """Record that the encoded image `data` is searched under `name`, and return its digest."""
        self.searched_names[digest := hashlib.sha256(data).digest()].append(name)
        return digest

    def add_unsearched_image(self, file: SourceFile, problem: str, is_decoded: bool) -> None:
        """Record an image that cannot be decoded, or that has no detectable face if `is_decoded`."""
        self.unsearched_images[file.name] = problem
        # An undecodable image without a label may show any identity, so it counts as an identity of its own.
        if file.identity or not is_decoded:
            self.unresolved_identities.add(file.identity or file.name)
        if not is_decoded:
            self.undecodable_names.append(file.name)

    def _iter_rejected(
        self, source: Source, stored_names: set[str], failures: dict[str, InventoryItem]
    ) -> Iterator[SourceFile]:
        for file in source.files:
            if file.name in stored_names:
                continue
            is_withdrawn = is_file_forgotten(file, self.forgotten)
            self.forgotten_count += is_withdrawn
            for item in _read_items(file):
                if is_withdrawn:
                    self.forgotten_digests.add(hashlib.sha256(item.data).digest())
                elif item.problem:
                    failures[file.name] = item
                else:
                    self.register_image(file.name, item.data)
                    yield file

    def list_remaining_images(self, stored_names: set[str]) -> Iterator[SourceFile]:
        """Yield every image that is not in `stored_names`. Call `register_image` for the stored ones first."""
        if not (source := self.source):
            return
        failures: dict[str, InventoryItem] = {}
        yield from self._iter_rejected(source, stored_names, failures)
        withdrawn_names = {file.name for file in source.files if is_file_forgotten(file, self.forgotten)}
        opened_containers: set[str] = set()
        for item in list_contents(source.path, opened_containers) if source.path else ():
            digest = hashlib.sha256(item.data).digest()
            if item.name in withdrawn_names or any(is_forgotten(part, self.forgotten) for part in item.name.split("/")):
                continue
            if item.problem:
                failures[item.name] = item
            elif digest not in self.forgotten_digests:
                self.inventory_names[digest].append(item.name)
                if digest not in self.searched_names:
                    self.register_image(item.name, item.data)
                    yield SourceFile(item.name, None, partial(bytes, item.data))
        files = {file.name: file for file in source.files if file.name in failures}
        for name, item in failures.items():
            # A reader rejects a container file, but the inventory has listed its contents.
            if name in opened_containers:
                continue
            if is_image_name(name) or (name in files and source.is_packed):
                self.add_unsearched_image(files.get(name) or SourceFile(name, None, bytes), item.problem, False)
            else:
                self.unsearched_files[name] = item.problem

    def _iter_duplicates(self) -> Iterator[tuple[str, str]]:
        """Yield each other name of a searched image, with the name under which it was searched."""
        for digest, names in self.inventory_names.items():
            if len(names) > len(searched_names := self.searched_names[digest]):
                yield from ((name, searched_names[0]) for name in set(names) - set(searched_names))

    def save(self, stored_count: int, remaining_count: int, output_directory: Path) -> Summary:
        """Write the lists of unsearched and duplicate files, and write and return the coverage counts."""
        unsearched = sorted((self.unsearched_images | self.unsearched_files).items())
        write_csv(output_directory / UNSEARCHED_FILE, pd.DataFrame(unsearched, columns=["name", "reason"]))
        duplicates = pd.DataFrame(sorted(self._iter_duplicates()), columns=["duplicate", "name"], dtype=str)
        duplicates.to_parquet(output_directory / DUPLICATES_FILE)
        summary = {
            "pictures": stored_count + remaining_count + len(self.undecodable_names),
            "unsearched_pictures": len(self.unsearched_images),
            "undecodable_pictures": len(self.undecodable_names),
            "unsearched_files": len(self.unsearched_files),
            "unsearched_people": len(self.unresolved_identities - self.searched_identities),
            "forgotten_pictures": self.forgotten_count,
            "forgotten_people": len(self.forgotten),
        }
        write_summary(output_directory / COVERAGE_FILE, summary)
        return summary
