"""Built-in generators and plug-ins are sampled through the same protocols."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import TINY_GENERATOR, create_clustered_embeddings, create_noise_faceset, run_snakemake
from synthfaces.core import winograd
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet
from synthfaces.core.images import decode_image
from synthfaces.core.resampling import quantize_images
from synthfaces.core.shards import SINGLE_SHARD, Shard
from synthfaces.methods import ClassConditional, Editable, Generator, GeneratorMethod, Job, Resources
from synthfaces.methods.generators.decoder.network import Decoder
from synthfaces.methods.generators.deformer import DeformerShape
from synthfaces.methods.generators.deformer.network import Deformer
from synthfaces.methods.registry import get_registered_methods
from synthfaces.methods.samplers.direct import RandomIdentities
from synthfaces.methods.samplers.rendering import Renderer, SampleRequest, derive_identity_seed
from synthfaces.networks.shapes import StyleGanShape
from synthfaces.networks.stylegan import StyleGan2
from synthfaces.study import jobs
from synthfaces.study.lineage import ConfigNode, get_family_blocking_reason, list_independent_judges
from synthfaces.study.user_files import get_pretrained_models
from synthfaces.study.validation import load_study

PLUGIN_SOURCE = """
from typing import Annotated

from synthfaces.methods import *


@register("linear")
class Linear(GeneratorMethod, Weights):
    protocols = (ClassConditional, Editable)
    sampling_resources = Resources(memory_mb=23456, images_per_minute=7)
    required_packages = ("safetensors",)

    decoder: Model
    tables: Annotated[str, File(folder=True)]
    trained_on: Annotated[Names, Ref("datasets", LEARNED_ELSEWHERE_FROM)] = []

    def load_from_job(self, job):
        from safetensors.torch import load_file

        classes = (job.input("tables") / "classes.txt").read_text().split()
        return LinearGenerator(classes, **load_file(job.input("weights")), **load_file(job.input("decoder")))


class LinearGenerator(ClassConditional, Editable):
    resolution, batch_size = 32, 5

    def __init__(self, classes, centroids, basis):
        self.classes, self.centroids, self.basis = classes, centroids, basis

    def mix_classes(self, indices, weights):
        return (self.centroids[indices] * self.centroids.new_tensor(weights)[:, :, None]).sum(dim=1)

    def sample_inputs(self, seeds):
        import numpy as np

        values = self.basis.new_tensor(np.array([np.random.default_rng(seed).standard_normal(5) for seed in seeds]))
        return values[:, :4], values[:, 4:]

    def map_latents(self, identities, z):
        return identities + 0.3 * z

    def truncate(self, w, psi):
        return psi * w

    def synthesize(self, w, noise):
        assert len(w) <= self.batch_size
        return (w @ self.basis + 0.1 * noise).tanh().view(-1, 3, 32, 32)


@register("undeclared")
class Undeclared(Linear):
    protocols = (Editable,)


@register("needs_package")
class NeedsPackage(Linear):
    required_packages = ("safetensors", "synthfaces-absent-package")


@register("guided")
class Guided(GeneratorMethod):
    train_on: Annotated[Name, Ref("datasets", LEARNS_FROM)]
    guide: Annotated[Name, Ref("recognizers", GUIDED_BY, ("sampling",))]

    def load_from_job(self, job):
        return GuidedGenerator(job.load_recognizer("guide").network)


class GuidedGenerator:
    # An image is the sign of the gradient of one embedding dimension, which is the identity.
    resolution = 32

    def __init__(self, network):
        self.network = network

    def identities(self, seeds):
        raise AssertionError("the identities must be selected jointly")

    def select_identities(self, seeds):
        import torch

        return torch.arange(len(seeds))

    def generate(self, identities, seeds):
        import torch

        with torch.enable_grad():
            images = torch.full((len(seeds), 3, 32, 32), 0.5, requires_grad=True)
            return torch.autograd.grad(self.network(images).gather(1, identities[:, None]).sum(), images)[0].sign()


@register("pixel_recognizer")
class PixelRecognizer(RecognizerMethod):
    def load(self, weights, runtime):
        import torch
        from synthfaces.io.models.embedder import Embedder, Recognizer

        return Embedder(Recognizer(torch.nn.Flatten(), 32, 3072, "pixels"), runtime)
"""
UNALIGNED_SETTINGS = {"generator": "mine", "realign": False, "size": 32}
GENERATOR_FILES = ["centroids.safetensors", "basis.safetensors", "tables"]


@pytest.fixture(scope="module")
def plugin_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugin") / "linear.py"
    path.write_text(PLUGIN_SOURCE)
    return path


@pytest.fixture
def config(plugin_path, orl_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"centroids": torch.randn(3, 4)}, "centroids.safetensors")
    save_file({"basis": 0.3 * torch.randn(4, 3 * 32 * 32)}, "basis.safetensors")
    Path("tables").mkdir()
    Path("tables/classes.txt").write_text("a b c")
    files = dict(zip(["weights", "decoder", "tables"], GENERATOR_FILES, strict=True))
    walk_settings = {"threshold": -0.9, "max_false_matches": 1, "max_steps": 2}
    return {
        "plugins": [str(plugin_path)],
        "datasets": {
            "real": {"path": str(orl_directory / "test")},
            "classes": UNALIGNED_SETTINGS | {"images_per_identity": 2},
            "base": UNALIGNED_SETTINGS | {"count": 12},
            "walked": {"base": "base", "guide": "dlib", "identities": 3} | walk_settings,
            "edited": {"base": "base", "attribute": "yaw", "extremes": 0.5, "distances": [2], "unit": "raw"},
        },
        "generators": {"mine": {"method": "linear", "trained_on": "real"} | files},
        "recognizers": {"dlib": {"weights": "dlib"}, "pixels": {"method": "pixel_recognizer"}},
        "evaluation": {"judges": ["dlib", "pixels"]},
    }


def get_job_spec(config, name):
    return jobs.build_node_spec(load_study(config), ConfigNode("datasets", name))


def make_dataset(config, name, shard=SINGLE_SHARD):
    spec = get_job_spec(config, name)
    files = {key: list(map(Path, paths)) for key, paths in spec.files.items()}
    outputs = {"faceset": Path("results/datasets", name), "rejected": Path("r.csv"), "direction": Path("d.npz")}
    spec.method.make(Job(files, outputs, spec.methods, spec.facts, shard=shard, device="cpu", precision="fp32"))
    return FaceSet(outputs["faceset"])


def assert_rendered_from_latents(mated, base):
    """Each image must be the plug-in's output for its stored w, with the noise of its base image."""
    basis, seeds = load_file("basis.safetensors")["basis"], {row["identity"]: row["stream"] for row in base.iter_rows()}
    for row in mated.iter_rows():
        noise = np.random.default_rng(seeds[row["identity"]]).standard_normal(5)[4]
        expected = quantize_images((torch.tensor(row["w"]) @ basis + 0.1 * noise).tanh().view(1, 3, 32, 32))[0]
        assert np.abs(np.asarray(decode_image(row["full"]), int) - expected.numpy()).max() <= 1


def test_plugin_with_two_weight_files_makes_mated_sets(config):
    base = make_dataset(config, "base")
    embeddings, labels = create_clustered_embeddings(5, 2, size=128)
    create_noise_faceset(Path("results/datasets/real"), labels)
    for directory in "embeddings/real", "measures":
        Path("results", directory).mkdir(parents=True)
    np.save("results/embeddings/real/dlib.npy", embeddings)
    pd.DataFrame({"yaw": base.read_latents("w")[:, 0]}).to_parquet("results/measures/base.parquet")

    walked, edited = make_dataset(config, "walked"), make_dataset(config, "edited")
    assert [Path(name).stem for name in walked.table["name"]] == ["base", "pc1+2", "pc2+2"] * 3
    offsets = edited.read_latents("w")[1::2] - base.read_latents("w")
    assert np.linalg.norm(offsets, axis=1) == pytest.approx(np.full(12, 2), abs=1e-4)
    assert offsets[:, 0].min() > 0
    assert_rendered_from_latents(walked, base)
    assert_rendered_from_latents(edited, base)

    config["datasets"]["edited"]["boundary"] = str(Path("d.npz").rename("saved.npz"))
    make_dataset(config, "edited")
    save_file({"basis": torch.randn(4, 3 * 32 * 32)}, "basis.safetensors")
    with pytest.raises(StudyError, match="fitted for another generator"):
        make_dataset(config, "edited")


def test_plugin_with_classes_is_sampled_per_class(config):
    assert make_dataset(config, "classes").table["identity"].tolist() == list("aabbcc")


def test_generator_files_and_resources_reach_every_sampling_job(config):
    for name in "classes", "base", "walked", "edited":
        spec = get_job_spec(config, name)
        assert set(GENERATOR_FILES) <= {path for paths in spec.files.values() for path in paths}
        assert spec.method.get_resources(spec.methods) == Resources(23456, 1, 7)
    before = get_job_spec(config, "walked").get_cache_key(load_study(config))
    Path("tables/classes.txt").write_text("a b other")
    assert get_job_spec(config, "walked").get_cache_key(load_study(config)) != before


def test_dry_run_lists_generator_files_as_inputs(config, tmp_path):
    plan = run_snakemake(tmp_path, "--dry-run", "results/datasets/walked", config=config)
    (inputs,) = re.findall(r"input: (.*)\n +output: results/datasets/walked,", plan)
    assert set(GENERATOR_FILES) <= set(inputs.split(", "))


def test_model_setting_may_be_a_download(config):
    config["generators"]["mine"]["decoder"] = "edgeface-s"
    (download,) = get_job_spec(config, "walked").files["generator__decoder"]
    assert download.startswith("results/downloads/")
    assert get_pretrained_models(load_study(config))["generators.mine.decoder"].weights == "edgeface-s"


@pytest.mark.slow
def test_workflow_makes_mated_set_of_plugin(config, tmp_path):
    run_snakemake(tmp_path, "results/datasets/walked", config=config)
    walked = FaceSet(Path("results/datasets/walked"))
    assert len(walked) == 9
    assert_rendered_from_latents(walked, FaceSet(Path("results/datasets/base")))


def test_generator_without_declared_training_data_is_unchecked(config):
    assert get_family_blocking_reason(load_study(config), "classes") is None
    del config["generators"]["mine"]["trained_on"]
    assert "generators.mine learned from are not at hand" in get_family_blocking_reason(load_study(config), "classes")


def test_plugin_uses_gradients_of_its_recognizer_and_selects_identities_jointly(config):
    config["generators"] = {"mine": {"method": "guided", "train_on": "real", "guide": "pixels"}}
    sampler_settings = UNALIGNED_SETTINGS | {"method": "random_identities", "identities": 4, "images_per_identity": 1}
    config["datasets"] = {"real": config["datasets"]["real"], "drawn": sampler_settings}
    (crops,) = make_dataset(config, "drawn", Shard(1, 2)).crops(1)
    assert [crop[0, :, 0].argmax() for crop in crops] == [2, 3]
    assert list_independent_judges(load_study(config), "drawn") == ["dlib"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "undeclared"}, "implements ClassConditional, which does not match Undeclared.protocols"),
        ({"method": "needs_package"}, "requires the package 'synthfaces-absent-package'"),
        ({"decoder": "absent.safetensors"}, r"generators\.mine\.decoder\.weights: .* does not exist"),
    ],
)
def test_invalid_generator_declaration_is_rejected(config, change, message):
    config["generators"]["mine"] |= change
    del config["datasets"]["classes"]
    with pytest.raises(StudyError, match=message):
        make_dataset(config, "base")


def save_network(method, path, classes):
    if method == "deformer":
        network = Deformer(DeformerShape(resolution=32, width=8, identity_size=4, latent_size=4), classes, 3)
        network.mapping.classes.normal_()
        return network.save(path, [])
    network_class = {"stylegan": StyleGan2, "decoder": Decoder}[method]
    return network_class(StyleGanShape(**TINY_GENERATOR), classes).save(path)


@pytest.mark.parametrize("method", ["stylegan", "deformer", "decoder"])
def test_built_in_generator_satisfies_protocols(method, runtime, locator, tmp_path):
    save_network(method, tmp_path / "weights", list("abcd"))
    declaration = get_registered_methods(GeneratorMethod)[
        "pretrained" if method == "decoder" else method
    ].model_construct()
    generator = declaration.load(tmp_path / "weights", runtime)
    assert all(isinstance(generator, protocol) for protocol in (Generator, ClassConditional, Editable))
    assert declaration.protocols == (ClassConditional, Editable)

    settings = RandomIdentities(**UNALIGNED_SETTINGS, identities=1)
    renderer = Renderer(generator, settings, 0, locator)
    (sample,) = renderer.sample([SampleRequest(renderer.create_identity("new", settings), 0)])
    with torch.no_grad():
        images = generator.generate(generator.identities([derive_identity_seed(0, "new"), 1]), [sample.seed, 2])
    assert np.abs(quantize_images(images)[0].numpy().astype(int) - sample.image).max() <= 1


def test_sampling_uses_winograd_filter_cache(locator, tmp_path):
    shape = StyleGanShape(**TINY_GENERATOR | {"channel_base": 4096, "channel_max": winograd.MIN_CHANNELS})
    StyleGan2(shape, list("abcd")).save(tmp_path / "weights")
    settings = RandomIdentities(**UNALIGNED_SETTINGS, identities=1)
    renderer = Renderer.from_weights(tmp_path / "weights", settings, 0, locator)
    with winograd.WinogradMode(), mock.patch.object(winograd, "_filter_cache", {}) as filter_cache:
        renderer.sample([SampleRequest(renderer.create_identity("new", settings), 0)])
    assert filter_cache


def test_unconditional_generator_has_no_random_identities(locator, tmp_path):
    save_network("stylegan", tmp_path / "weights", [])
    settings = RandomIdentities(**UNALIGNED_SETTINGS, identities=1)
    renderer = Renderer.from_weights(tmp_path / "weights", settings, 0, locator)
    with pytest.raises(StudyError, match="is unconditional"):
        settings.sample(renderer, tmp_path / "faces", tmp_path / "rejected.csv")


def test_registry_imports_no_heavy_library():
    program = """
import sys
from synthfaces.methods import DatasetMethod, registry
assert "per_class" in registry.get_registered_methods(DatasetMethod)
assert not {"torch", "numpy"} & set(sys.modules)
"""
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True
    )
