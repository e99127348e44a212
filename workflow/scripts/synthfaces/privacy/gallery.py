"""Reads surveyed datasets as one sequence of faces: the rows of their face sets, then their additional faces."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from synthfaces.core.faceset import FaceSet
from synthfaces.core.tables import read_summary

# The file names in a survey's directory.
EXTRA_FACES_DIRECTORY, THUMBNAILS_FILE, INDEX_FILE = "extra", "thumbnails.bin", "index.npz"
COVERAGE_FILE, UNSEARCHED_FILE, DUPLICATES_FILE = "coverage.json", "unsearched.csv", "duplicates.parquet"


class SurveyedFaces:
    """Random access to the faces of one or more surveyed datasets.

    Faces are indexed in one sequence: the rows of all face sets, then the additional faces of all surveys.

    Args:
        facesets: The directory of each face set.
        surveys: The directory that `run_survey` wrote for each of them.
    """

    def __init__(self, facesets: Sequence[Path], surveys: Sequence[Path]) -> None:
        self.surveys = surveys
        self.facesets = list(map(FaceSet, facesets))
        self.extras = [FaceSet(survey / EXTRA_FACES_DIRECTORY) for survey in surveys]
        self.parts = self.facesets + self.extras
        self.starts = np.cumsum([0, *map(len, self.parts)])
        self.row_count = sum(map(len, self.facesets))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def _locate_row(self, row: int) -> tuple[FaceSet, int]:
        part = self.starts.searchsorted(row, "right") - 1
        return self.parts[part], row - self.starts[part]

    def read_image(self, row: int) -> bytes:
        """Return the encoded crop of face `row`. Sequential access is fastest."""
        faceset, index = self._locate_row(row)
        return faceset.read_image(index)

    def get_record(self, row: int) -> tuple[str, str]:
        """Return a face's `identity` and `name`."""
        faceset, index = self._locate_row(row)
        return faceset.table["identity"][index], faceset.table["name"][index]

    def read_column(self, name: str) -> np.ndarray:
        """Return the table column `name` for all faces, as an object array."""
        return np.concatenate([part.table[name].to_numpy(object) for part in self.parts])

    def get_identities(self) -> np.ndarray:
        """Return each face's identity. An unlabelled file counts as an identity of its own."""
        identities = self.read_column("identity")
        return np.where(identities == "", self.read_column("name"), identities)

    def get_labels(self) -> np.ndarray:
        """Return integer identity labels for a single dataset. Its rows keep the labels of its face set."""
        row_identities, identities = self.facesets[0].identities, self.get_identities()
        return pd.factorize(np.concatenate([np.array(row_identities, object), identities]))[0][len(row_identities) :]

    @cached_property
    def coverage(self) -> Counter[str]:
        """The coverage counts, summed over the surveys."""
        return sum((Counter(read_summary(survey / COVERAGE_FILE)) for survey in self.surveys), Counter[str]())

    def load_index_arrays(self, name: str) -> list[np.ndarray]:
        """Load the array `name` from each survey's index."""
        return [np.load(survey / INDEX_FILE)[name] for survey in self.surveys]

    def get_face_array(self, name: str) -> np.ndarray:
        """Concatenate the index arrays `name`, which have one entry per face, in face order."""
        splits = [
            np.split(array, [len(rows)])
            for array, rows in zip(self.load_index_arrays(name), self.facesets, strict=True)
        ]
        return np.concatenate([rows for rows, _ in splits] + [extras for _, extras in splits])

    def load_thumbnails(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Load all thumbnails. The first thumbnail of a face is that of its aligned crop.

        Returns:
            The thumbnails, uint8 (T, size, size), and the face index of each, int64 (T,).
        """
        parts = [np.memmap(survey / THUMBNAILS_FILE, np.uint8, "r").reshape(-1, size, size) for survey in self.surveys]
        rows = []
        for index, (faceset, owners) in enumerate(zip(self.facesets, self.load_index_arrays("owners"), strict=True)):
            extra_start = self.starts[len(self.facesets) + index] - len(faceset)
            rows.append(owners + np.where(owners < len(faceset), self.starts[index], extra_start))
        return parts[0] if len(parts) == 1 else np.concatenate(parts), np.concatenate(rows)
