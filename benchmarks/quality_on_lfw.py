"""Measures how well the two trainable quality algorithms identify the images that cause false non-matches.

    python benchmarks/quality_on_lfw.py LFW_DIRECTORY EDGEFACE_WEIGHTS WORK_DIRECTORY [SYNTHFACES_OPTION ...]

LFW_DIRECTORY has train/ and test/, with disjoint identities. Both algorithms are trained on train/, and neither uses
EdgeFace. A tenth of the test images get a blurred copy before alignment. In the dataset `test`, another tenth get a
partly occluded copy.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from PIL import Image, ImageFilter

SMALL_RECOGNIZER = {
    "train_on": "train", "depth": 18, "width": 16, "input_size": 48, "embedding_size": 128, "batch_size": 64,
    "epochs": 12, "learning_rate_steps": [8, 11], "augment_operations": 1,
}  # fmt: skip
QUALITY_REGRESSOR = {
    "method": "faceqnet_style", "train_on": "train", "labeller": "dlib", "width": 8, "input_size": 48, "epochs": 6,
}  # fmt: skip
BLURRED_FRACTION = 0.1
# By dataset name.
OCCLUDED_FRACTIONS = {"blurred": 0.0, "test": 0.1}


def write_degraded_dataset(source_directory: Path, output_directory: Path, occluded_fraction: float) -> None:
    """Copy each identity with at least two images in grayscale, and add blurred and occluded copies of some images."""
    rng = np.random.default_rng(0)
    for identity_directory in sorted(source_directory.iterdir()):
        if len(paths := sorted(identity_directory.iterdir())) < 2:
            continue
        (directory := output_directory / identity_directory.name).mkdir(parents=True, exist_ok=True)
        for path in paths:
            image, random_value = Image.open(path).convert("L"), rng.random()
            image.save(directory / f"{path.stem}.png")
            if random_value < BLURRED_FRACTION:
                image = image.filter(ImageFilter.GaussianBlur(rng.uniform(3, 7)))
            elif random_value < BLURRED_FRACTION + occluded_fraction:
                left, top = rng.integers(80, 125, 2).tolist()
                image.paste(int(rng.integers(256)), (left, top, left + 50, top + 45))
            else:
                continue
            image.save(directory / f"{path.stem}-degraded.png")


def main(lfw_directory: Path, edgeface_path: Path, work_directory: Path) -> None:
    datasets = {"train": {"path": str(lfw_directory.absolute() / "train")}}
    for name, occluded_fraction in OCCLUDED_FRACTIONS.items():
        datasets[name] = {"path": name}
        if not (work_directory / name).exists():
            write_degraded_dataset(lfw_directory / "test", work_directory / name, occluded_fraction)
    config = {
        "datasets": datasets,
        "recognizers": {
            "edgeface": {"weights": str(edgeface_path.absolute())},
            "dlib": {"weights": "dlib"},
            "small": SMALL_RECOGNIZER,
        },
        "evaluation": {"judges": ["edgeface", "dlib", "small"], "reference": "blurred"},
        "quality": {
            "datasets": list(OCCLUDED_FRACTIONS),
            "algorithms": {"serfiq": {"method": "serfiq", "recognizer": "small"}, "regressor": QUALITY_REGRESSOR},
        },
    }
    (work_directory / "config.yaml").write_text(yaml.safe_dump(config))
    executable = Path(sys.executable).with_name("synthfaces")
    subprocess.run([executable, "run", "results/tables", *sys.argv[4:]], cwd=work_directory, check=True)
    edc = pd.read_csv(work_directory / "results/tables/edc.csv")
    print(edc.assign(relative_pauc=edc["pauc"] / edc["pauc_random"]).to_string(index=False))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]))
