"""Checks that the privacy gate finds the same copies, orientations and scores on a GPU as on the CPU."""

from pathlib import Path

import pandas as pd
from PIL import Image, ImageFilter, ImageOps

from fixtures import Fixtures, encode_jpeg, load_orl_image
from synthfaces.alignment.importing import import_dataset
from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.settings import ImportSettings
from synthfaces.core.faceset import FaceSet, write_faceset
from synthfaces.core.images import decode_image, encode_png
from synthfaces.core.runtime import Runtime
from synthfaces.io.models.embedder import Embedder, embed_faceset
from synthfaces.io.sources.datasets import open_source
from synthfaces.privacy.gallery import SurveyedFaces
from synthfaces.privacy.pipeline import EmbeddedSet, SourceAuditor

# Rounding may move a score by this much, and so change the flag of a score that is this close to the threshold.
SCORE_TOLERANCE = 0.01


def _write_images(images: dict[str, Image.Image], directory: Path) -> Path:
    for name, image in images.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / f"{name}.jpg").write_bytes(encode_jpeg(ImageOps.expand(image, 24, "grey")))
    return directory


def _write_datasets(fixtures: Fixtures) -> list[Path]:
    """Write a source, and a set to audit with copies, mated images and non-mated images. Return both directories."""
    subjects = range(11, 14 if fixtures.tiny else 31)
    numbers = range(1, 4 if fixtures.tiny else 9)
    source = {f"{subject}/{number}": load_orl_image(subject, number) for subject in subjects for number in numbers}
    source |= {"11/duplicate": source["11/1"], "12/rotated": load_orl_image(12, 9).rotate(180)}
    audited: dict[str, Image.Image] = {}
    for subject in subjects:
        original = source[f"{subject}/2"]
        audited |= {
            f"mirrored{subject}/1": ImageOps.mirror(original),
            f"blurred{subject}/1": original.filter(ImageFilter.GaussianBlur(1)),
            f"rotated{subject}/1": original.rotate(180),
            f"mated{subject}/1": load_orl_image(subject, 10),
            f"nonmated{subject}/1": load_orl_image(31 + subject % 10, 1 + subject // 10),
        }
    return [_write_images(images, fixtures.create_directory()) for images in (source, audited)]


def _import_images(image_directory: Path, runtime: Runtime, output_directory: Path) -> FaceSet:
    rejections_path = output_directory / "rejected.csv"
    import_dataset(image_directory, ImportSettings(path="."), FaceLocator(runtime), output_directory, rejections_path)
    return FaceSet(output_directory)


def _restore_rotations(faceset: FaceSet, output_directory: Path) -> FaceSet:
    """Undo the import's orientation correction, which a generator's samples do not get before the gate."""
    rows = list(faceset.iter_rows())
    for row in rows:
        if row["name"].startswith("rotated"):
            row["image"] = encode_png(decode_image(row["image"]).rotate(180))
    write_faceset(output_directory, rows, faceset.size)
    return FaceSet(output_directory)


def _run_audit(
    image_directories: list[Path], source: FaceSet, audited: FaceSet, runtime: Runtime, output_directory: Path
) -> tuple[dict[str, object], pd.DataFrame]:
    """Return a summary of the source's survey, and a table with one row per audited face."""
    judge = Embedder("dlib", runtime)
    embedded_source, embedded_audited = (
        EmbeddedSet(faceset, open_source(directory), embed_faceset(faceset, judge))
        for faceset, directory in zip((source, audited), image_directories, strict=True)
    )
    auditor = SourceAuditor(embedded_source, judge, FaceLocator(runtime), output_directory / "real")
    auditor.audit_set(embedded_audited, output_directory)
    table = pd.read_parquet(output_directory / "inspection").join(pd.read_parquet(output_directory / "matches"))
    table = table.assign(
        upright=SurveyedFaces([audited.directory], [output_directory / "survey"]).get_face_array("upright"),
        margin=table["score"] - auditor.index.get_image_threshold(99),
    )
    survey = {
        **auditor.faces.coverage,
        "searched": list(auditor.faces.read_column("name")),
        "repeats": auditor.index.calibration.repeated_image_count,
    }
    return survey, table


def check_gate(fixtures: Fixtures) -> None:
    """Audit one set with the runtime under test and with the CPU in fp32, and compare the results."""
    cpu_runtime, directories = fixtures.reference_runtime, _write_datasets(fixtures)
    source, audited = (_import_images(directory, cpu_runtime, fixtures.create_directory()) for directory in directories)
    audited = _restore_rotations(audited, fixtures.create_directory())
    (actual_survey, actual), (expected_survey, expected) = (
        _run_audit(directories, source, audited, runtime, fixtures.create_directory())
        for runtime in (fixtures.runtime, cpu_runtime)
    )
    for column in "copy", "upright", "flagged":
        print(f"{column}: {actual[column].sum()} of {len(actual)} images, and {expected[column].sum()} on the CPU")
        if expected[column].nunique() < 2:
            raise AssertionError(f"column '{column}' is constant, so its comparison would be vacuous")
    errors = (actual[["likeness", "margin"]] - expected[["likeness", "margin"]]).abs().max(skipna=False)
    print(f"maximum error: {errors['likeness']:.2g} in pixel correlation, {errors['margin']:.2g} in score margin")
    comparisons = {
        "survey": actual_survey == expected_survey,
        "copies": actual["copy"].equals(expected["copy"]),
        "originals": actual["original"][expected["copy"]].equals(expected["original"][expected["copy"]]),
        "orientations": actual["upright"].equals(expected["upright"]),
        "scores": (errors <= SCORE_TOLERANCE).all(),
    }
    if mismatches := [name for name, is_equal in comparisons.items() if not is_equal]:
        raise AssertionError(f"results that differ from the CPU's: {', '.join(mismatches)}")
