"""Runs the steps of docs/lab.md with small models."""

import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from snakemake.utils import update_config

from support import ROOT, TINY_GENERATOR, TINY_RECOGNIZER, create_training_directories, run_snakemake
from synthfaces.core.images import decode_image
from synthfaces.evaluation.distributions import compute_edc_curve, compute_pauc
from synthfaces.methods.generators.stylegan import WarmStartSettings
from synthfaces.methods.generators.stylegan.warm_start import train_warm_start
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape, StyleGanShape

LAB_PAGE = (ROOT / "docs/lab.md").read_text()
INITIAL_CONFIG, ADDED_CONFIG = (yaml.safe_load(block.split("```")[0]) for block in LAB_PAGE.split("```yaml\n")[1:])
FIRST_TARGETS, SECOND_TARGETS = (block.split("```")[0].split()[2:] for block in LAB_PAGE.split("```sh\n")[1:])
YAW_TARGETS = [-8, 8]
SMALL_OVERRIDES = {
    "datasets": {
        "base": {"count": 60, "filter": None},
        "turned": {"targets": YAW_TARGETS, "identities": 12, "extremes": 0.3, "apart_fmr": 0.001},
    },
    "recognizers": {"judge": {"weights": "dlib"}, "arcface": {"weights": "small.safetensors", "check": False}},
    "evaluation": {"bootstrap": 20},
    "quality": {"pose": None},
    # This generator's faces are too blurred for any judge to clear them.
    "privacy": {"allow_unchecked": ["turned"]},
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory, orl_faces, orl_directory, runtime):
    """A study whose generator was trained on other identities than those in `photos`, so the gate finds no leak."""
    directory = tmp_path_factory.mktemp("lab")
    for identity in sorted((orl_directory / "train").iterdir())[:10]:
        shutil.copytree(identity, directory / "photos" / identity.name)
    shape = StyleGanShape(**TINY_GENERATOR | {"resolution": 64, "channel_base": 512})
    weights = directory / "generator.safetensors"
    train_warm_start(
        orl_faces, shape, WarmStartSettings(epochs=60), 0, runtime, create_training_directories(directory), weights
    )
    IResNet(IResNetShape(**TINY_RECOGNIZER)).save(directory / "small.safetensors")
    return directory


def test_lab_guide_from_generator_to_edc_with_external_matcher(directory, dlib):
    config, release = INITIAL_CONFIG, directory / "results/release/turned"
    update_config(config, SMALL_OVERRIDES)
    # The first run of the guide, without the report.
    run_snakemake(
        directory, *(target.replace("all", "results/release/turned") for target in FIRST_TARGETS), config=config
    )
    metadata = pd.read_csv(release / "metadata.csv", dtype={"identity": str})
    mates = metadata[metadata["role"] == "mate"]
    assert mates["identity"].nunique() >= 5
    assert (mates["yaw"] - mates["target"]).abs().max() <= 2.01
    assert set(zip(mates["file_name"].str[-8:], mates["target"], strict=True)) == {("0002.png", -8), ("0003.png", 8)}
    parquet_metadata = pd.read_parquet(release / "parquet").drop(columns=["image", "name"])
    pd.testing.assert_frame_equal(parquet_metadata, metadata.drop(columns="file_name"), check_dtype=False)
    checksums = (release / "SHA256SUMS").read_text()

    names = metadata["file_name"].str.removeprefix("images/")
    images = [decode_image((release / name).read_bytes()) for name in metadata["file_name"]]
    embeddings = pd.DataFrame(dlib.embed_images(images), names).loc
    pairs = pd.read_csv(directory / "results/private/pairs/turned.csv")
    pairs["similarity"] = 1000 * np.vecdot(
        embeddings[pairs["first"]].to_numpy(), embeddings[pairs["second"]].to_numpy()
    )
    pairs.to_csv(directory / "matcher.csv", index=False)
    quality = pd.Series(-metadata["size"].abs().to_numpy(), names)
    quality_table = pd.DataFrame({"file": [*(f"{release}/images/" + names), "stray.png"], "q": [*quality, 0]})
    quality_table.to_csv(directory / "quality.csv", index=False)
    update_config(config, ADDED_CONFIG)
    assert "make_edits" not in run_snakemake(directory, *SECOND_TARGETS, config=config)
    assert (release / "SHA256SUMS").read_text() == checksums

    def read_table(name):
        return pd.read_csv(directory / f"results/tables/{name}.csv")

    mated = pairs[pairs["first"].str[:6] == pairs["second"].str[:6]]
    errors = (mated["similarity"] < mated["similarity"].quantile(0.05)).to_numpy()
    curve = compute_edc_curve(
        np.minimum(*(quality[mated[column]].to_numpy() for column in ("first", "second"))), errors
    )
    edc = read_table("edc").query("judge == 'our_matcher'").set_index("algorithm")
    assert edc["pairs"].to_dict() == {"serfiq": len(mated), "our_quality": len(mated)}
    assert edc["pauc"]["our_quality"] == pytest.approx(compute_pauc(*curve, 0.2))
    assert (read_table("edc")["starting_error"] > 0).all()
    assert read_table("names").groupby("name")["unknown"].sum().to_dict() == {"our_matcher": 0, "our_quality": 1}
    assert read_table("targets")["max_error"].max() <= 2.01
    assert all((directory / f"results/figures/{kind}-our_matcher.png").exists() for kind in ("edc", "det"))
    report = (directory / "results/report.html").read_text()
    assert "the results of our_quality fits: 1 unknown." in report
    assert "An explicit setting lets" in report and "The same verdict holds" not in report
    assert "turned" in (directory / "results/work/stamps/supplied/quality-our_quality").read_text()
