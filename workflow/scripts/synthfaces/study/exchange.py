"""Lists the images of a dataset under the file names by which an external program knows them."""

import hashlib

import numpy as np
import pandas as pd

from synthfaces.core.faceset import FaceSet
from synthfaces.io.supplied import ExportedImages
from synthfaces.privacy.release import assign_release_names
from synthfaces.study.settings import Study
from synthfaces.study.user_files import get_source_directory_name


def list_exported_images(study: Study, dataset: str, faceset: FaceSet, passed: np.ndarray | None) -> ExportedImages:
    """Return the images of `dataset` under their source names if it is imported, or under their release names.

    The images of a release are sorted by release name, so that a pair list does not reveal the original row order.

    Args:
        passed: bool of shape (len(faceset),): the rows of a release that passed the gate. None selects all rows.
    """
    if directory := get_source_directory_name(study, dataset):
        source_names = faceset.table["name"].tolist()
        return ExportedImages(np.arange(len(faceset)), source_names, faceset.labels, [directory], len(faceset))
    passed = np.ones(len(faceset), bool) if passed is None else passed
    names, digest = assign_release_names(faceset, passed), hashlib.sha256()
    for image in faceset.iter_encoded(passed):
        digest.update(image)
    directories = [f"{dataset}/images", f"{dataset}/full_size"]
    labels = pd.factorize(names["identity"])[0]
    return ExportedImages(
        names.index.to_numpy(), names["name"].tolist(), labels, directories, len(faceset), digest.hexdigest()
    )
