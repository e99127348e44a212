"""Training steps, schedules and data loading of the recognizer and the StyleGAN generator."""

import contextlib
import copy
import dataclasses
import os
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from support import TINY_GENERATOR, TINY_RECOGNIZER, create_noise_faceset, create_training_directories
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet, write_faceset
from synthfaces.core.images import decode_image, encode_png
from synthfaces.evaluation.separability import measure_separability
from synthfaces.io.models.embedder import Embedder, embed_faceset
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.methods.generators.stylegan import IdentityLossSettings, TrainedGenerator
from synthfaces.methods.generators.stylegan.losses import ThirdPlayer
from synthfaces.methods.generators.stylegan.training import GanTrainingStep, InitialWeights, train_generator
from synthfaces.methods.recognizers.iresnet import TrainedRecognizer
from synthfaces.methods.recognizers.iresnet.training import RecognizerTrainer, get_learning_rate, train_recognizer
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.margins import CosFace
from synthfaces.networks.shapes import IResNetShape
from synthfaces.networks.stylegan import StyleGan2
from synthfaces.study.settings import EvaluationSettings
from synthfaces.training.batches import Batch, TrainingData
from synthfaces.training.distributed import SINGLE_PROCESS

RECOGNIZER_SETTINGS = TrainedRecognizer(
    train_on="x", epochs=30, learning_rate_steps=[24], batch_size=20, **TINY_RECOGNIZER
)


@pytest.fixture(scope="module")
def id3(orl_faces, runtime, tmp_path_factory):
    directory = tmp_path_factory.mktemp("id3")
    train_recognizer(
        [orl_faces],
        RECOGNIZER_SETTINGS,
        0,
        runtime,
        create_training_directories(directory),
        directory / "id3.safetensors",
    )
    return directory / "id3.safetensors"


def create_tiny_gan(runtime, **changes):
    settings = TrainedGenerator(**{"train_on": "x", "batch_size": 4} | TINY_GENERATOR | changes)
    third_player = ThirdPlayer(IResNet(IResNetShape(**TINY_RECOGNIZER)), 3, 64)
    return GanTrainingStep(StyleGan2(settings.shape, "abc"), third_player, settings, runtime)


def run_gan_step(gan, step):
    label = torch.tensor([0, 1, 2, 0], device=gan.runtime.device)
    return gan.run_step(step, torch.rand(4, 3, 32, 32, device=label.device) * 2 - 1, label, label, 0.1)


def has_changed(before, after):
    return any(
        not torch.equal(a, b) for a, b in zip(before.state_dict().values(), after.state_dict().values(), strict=True)
    )


def test_recognizer_training_separates_identities(id3, orl_faces, runtime, tmp_path):
    IResNet(RECOGNIZER_SETTINGS).save(tmp_path / "untrained.safetensors")
    trained, untrained = (
        measure_separability(
            embed_faceset(orl_faces, Embedder(weights, runtime)), orl_faces.labels, EvaluationSettings(bootstrap=20), 0
        )
        for weights in (id3, tmp_path / "untrained.safetensors")
    )
    assert trained["eer"] < 0.05 < untrained["eer"]


def test_warm_start_reduces_pixel_loss(small_generator):
    pixel_losses = pd.read_csv(small_generator.parent / "live/curves.csv")["pixels"]
    assert pixel_losses.iloc[-1] < pixel_losses.iloc[0] / 4


def test_third_player_lowers_identity_and_bns_loss(
    id3, small_generator, orl_faces, runtime, training_directories, tmp_path
):
    settings = TrainedGenerator(train_on="x", epochs=25, batch_size=16, learning_rate=0.001, discriminator_lead=20)

    def compute_losses(third_player, seed):
        """Train a generator, and return its identity and BNS losses under a new head fitted to other samples."""
        train_generator(
            orl_faces,
            settings,
            InitialWeights(small_generator, third_player),
            seed,
            runtime,
            training_directories,
            tmp_path / "end",
        )
        generator = StyleGan2.load(tmp_path / "end")
        torch.manual_seed(1)
        evaluator, label = ThirdPlayer(load_iresnet(id3), 10, 64), torch.arange(400) % 10
        with torch.no_grad():
            embeddings, layer_losses = evaluator.embed_with_bns(generator(torch.randn(400, 8), label))
        optimizer = torch.optim.Adam(evaluator.head.parameters(), 0.01)
        for _ in range(300):
            optimizer.zero_grad()
            evaluator.head(embeddings[:200], label[:200], 0.35).backward()
            optimizer.step()
        return evaluator.head(embeddings[200:], label[200:], 0.35).item(), layer_losses.mean().item()

    # The identity loss without the third player varies threefold between seeds.
    (sface_identity, sface_bns), (idnet_identity, idnet_bns) = (
        np.mean([compute_losses(third_player, seed) for seed in range(2)], axis=0) for third_player in (None, id3)
    )
    print(f"identity {sface_identity:.3f} -> {idnet_identity:.3f}, BNS {sface_bns:.3f} -> {idnet_bns:.3f}")
    assert idnet_identity < sface_identity / 2
    assert idnet_bns < sface_bns
    assert (training_directories.view.directory / "samples-100-percent.jpg").exists()
    assert "bns" in (training_directories.view.directory / "curves.csv").read_text()


def test_gan_step_updates_head_but_not_backbone(runtime):
    gan = create_tiny_gan(runtime)
    before = copy.deepcopy(gan)
    assert set(run_gan_step(gan, 0)) == {
        "discriminator",
        "real_sign",
        "r1",
        "adversarial",
        "identity",
        "bns",
        "path_length",
        "ada_p",
    }
    assert not {"r1", "path_length"} & set(run_gan_step(gan, 1))
    assert has_changed(before.third_player.head, gan.third_player.head)
    assert not has_changed(before.third_player.backbone, gan.third_player.backbone)
    assert has_changed(before.average, gan.average)
    assert has_changed(gan.generator, gan.average)


def test_generator_is_frozen_during_discriminator_lead(runtime):
    gan = create_tiny_gan(runtime, discriminator_lead=1, identity={"bns_weight": 0})
    before = copy.deepcopy(gan)
    run_gan_step(gan, 0)
    assert has_changed(before.discriminator, gan.discriminator)
    assert not has_changed(before.generator.synthesis, gan.generator.synthesis)
    assert "bns" not in run_gan_step(gan, 1)
    assert has_changed(before.generator.synthesis, gan.generator.synthesis)


def test_bf16_losses_match_fp32(runtime):
    def run_first_step(bf16):
        torch.manual_seed(0)
        gan = create_tiny_gan(dataclasses.replace(runtime, bf16=bf16), learning_rate=1e-9, discriminator_rate=1e-9)
        return {name: value.item() for name, value in run_gan_step(gan, 0).items() if name != "real_sign"}

    fp32_losses, bf16_losses = run_first_step(False), run_first_step(True)
    assert bf16_losses == pytest.approx(fp32_losses, rel=0.1)
    assert bf16_losses != fp32_losses


def test_steps_do_not_synchronize_with_host(runtime, monkeypatch):
    """Meta tensors have no values, so reading one raises, as does mixing one with a host tensor."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    runtime = dataclasses.replace(runtime, devices=(torch.device("meta"),))
    gan, trainer = create_tiny_gan(runtime), RecognizerTrainer(RECOGNIZER_SETTINGS, 3, 1, 0, SINGLE_PROCESS, runtime)
    for optimizer in [*gan.optimizers.values(), *trainer.optimizers.values()]:
        optimizer.step = lambda: None
    images, label = (
        torch.empty(40, 32, 32, 3, dtype=torch.uint8, device="meta"),
        torch.empty(40, dtype=torch.long, device="meta"),
    )
    metrics = run_gan_step(gan, 0) | run_gan_step(gan, 3) | trainer.train_step(Batch(0, label, images, label))[0]
    assert {value.device.type for value in metrics.values()} == {"meta"}


def test_default_schedules_match_paper():
    assert [IdentityLossSettings().get_margin(epoch) for epoch in (0, 6.9, 7, 48.9, 49, 80)] == pytest.approx(
        [0, 0, 0.05, 0.3, 0.35, 0.35]
    )
    rates = [get_learning_rate(TrainedRecognizer(train_on="x"), epoch, 1) for epoch in (0, 21, 22, 30, 39)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.001, 0.001])


def test_steps_setting_selects_warmup_and_linear_decay():
    settings = TrainedRecognizer(train_on="x", steps=100, learning_rate=0.01)
    rates = [get_learning_rate(settings, step, 3) for step in (0, 10, 55, 100)]
    assert rates == pytest.approx([1e-4, 0.01, 0.005, 0])


def test_grayscale_data_gives_grayscale_samples(runtime, training_directories, tmp_path):
    settings = TrainedGenerator(train_on="x", epochs=1, batch_size=4, **TINY_GENERATOR)
    color = create_noise_faceset(tmp_path / "color", "aabb")
    rows = [row | {"image": encode_png(decode_image(row["image"]).convert("L"))} for row in color.iter_rows()]
    write_faceset(tmp_path / "gray", rows, 16)

    def get_channel_range(name):
        train_generator(
            FaceSet(tmp_path / name), settings, InitialWeights(), 0, runtime, training_directories, tmp_path / "out"
        )
        images = StyleGan2.load(tmp_path / "out")(torch.randn(8, 8), torch.zeros(8, dtype=torch.long))
        return (images.amax(dim=1) - images.amin(dim=1)).max()

    assert get_channel_range("gray") < 1e-5
    assert get_channel_range("color") > 0.1


def test_non_finite_loss_is_reported_by_name(runtime, training_directories, tmp_path):
    backbone = IResNet(IResNetShape(**TINY_RECOGNIZER))
    backbone.bn2.running_var[0] = 1e30
    backbone.save(tmp_path / "id3")
    settings = TrainedGenerator(train_on="x", epochs=400, batch_size=4, **TINY_GENERATOR)
    with pytest.raises(StudyError, match="'bns' became inf at step 1 of 400"):
        train_generator(
            create_noise_faceset(tmp_path / "set", "aabb"),
            settings,
            InitialWeights(id3=tmp_path / "id3"),
            0,
            runtime,
            training_directories,
            tmp_path / "out",
        )
    assert not (tmp_path / "out").exists()


def test_concatenated_sets_have_disjoint_classes(runtime, tmp_path):
    facesets = [create_noise_faceset(tmp_path / name, "abab", seed=seed) for seed, name in enumerate("xy")]
    data = TrainingData(facesets, 16, 1)
    images = np.concatenate([crops for faceset in facesets for crops in faceset.crops(1)])
    batches = list(data.iterate_batches(0, range(4), 4, runtime.device))
    assert data.labels.tolist() == [0, 1, 0, 1, 2, 3, 2, 3]
    assert [batch.step for batch in batches] == [0, 1, 2, 3]
    assert sorted(torch.cat([batch.rows for batch in batches[2:]]).tolist()) == list(range(8))
    assert all(np.array_equal(batch.images, images[batch.rows]) for batch in batches)
    with pytest.raises(StudyError, match="batch_size is 9, but there are only 8"):
        data.get_steps_per_epoch(9)


def test_equal_shares_repeat_smaller_set(runtime, tmp_path):
    data = TrainingData(
        [create_noise_faceset(tmp_path / "x", "ab"), create_noise_faceset(tmp_path / "y", "ababab")], 16, 1, True
    )
    rows = torch.cat(
        [batch.rows for batch in data.iterate_batches(0, range(data.get_steps_per_epoch(4)), 4, runtime.device)]
    )
    assert rows.bincount().tolist() == [3, 3, 1, 1, 1, 1, 1, 1]


def test_decoded_cache_is_reused_until_set_changes(runtime, tmp_path, monkeypatch):
    facesets, cache = (
        [create_noise_faceset(tmp_path / name, "abab", seed=seed) for seed, name in enumerate("xy")],
        tmp_path / "c",
    )
    uncached, decoded_names, original_crops = TrainingData(facesets, 8, 1), [], FaceSet.crops
    monkeypatch.setattr(
        FaceSet, "crops", lambda self, *args: decoded_names.append(self.directory.name) or original_crops(self, *args)
    )
    for _ in range(2):
        TrainingData(facesets[:1], 8, 1, cache=cache)
        data = pickle.loads(pickle.dumps(TrainingData(facesets, 8, 3, cache=cache)))
        assert (data.digest, data.is_grayscale) == (uncached.digest, False)
        actual, expected = (source.iterate_batches(0, range(1, 8), 4, runtime.device) for source in (data, uncached))
        assert all(a.step == b.step and a.images.equal(b.images) for a, b in zip(actual, expected, strict=True))
    assert decoded_names == ["x", "y"]

    os.truncate(data.decoded_sets[1].path, 300)
    with pytest.raises(StudyError, match="truncated"):
        data.read_images(np.array([7]))
    assert TrainingData(facesets, 8, 1, cache=cache).read_images(np.arange(8)).equal(uncached.read_images(np.arange(8)))

    (cache / "y/notes.txt").write_text("mine")
    changed_set = create_noise_faceset(tmp_path / "y", "abab", seed=5)
    assert TrainingData([facesets[0], changed_set], 8, 1, cache=cache).digest != uncached.digest
    assert decoded_names == ["x", "y", "y", "y"] and len(list(cache.glob("y/*.decoded"))) == 1
    assert (cache / "y/notes.txt").exists()


def test_partial_fc_matches_cosface_on_sampled_classes():
    head, embeddings, label = CosFace(8, 200, 16), torch.randn(6, 8), torch.tensor([199, 3, 3, 0, 77, 120])
    draws = torch.stack([head.sample_classes(label, 0.1) for _ in range(400)])
    assert draws.shape[1] == 20 and all(len(set(row)) == 20 and {*label.tolist()} <= {*row} for row in draws.tolist())
    negative_counts = draws.flatten().bincount()[[1, 100, 198]]
    assert (negative_counts > 12).all() and (negative_counts < 55).all()

    state, sampled_classes = torch.get_rng_state(), head.sample_classes(label, 0.1)
    torch.set_rng_state(state)
    logit_mask = torch.full([200], -torch.inf).index_fill(0, sampled_classes, 0)
    expected = torch.nn.functional.cross_entropy(head.compute_logits(embeddings, label, 0.3) + logit_mask, label)
    torch.testing.assert_close(head(embeddings, label, 0.3, 0.1), expected)


def test_micro_batches_match_full_batch_step(runtime):
    """The trainer is in evaluation mode, because each micro-batch has its own batch-norm statistics."""
    batch = Batch(0, torch.arange(8), torch.randint(256, [8, 32, 32, 3], dtype=torch.uint8), torch.arange(8) % 3)
    results = []
    for count in 1, 4:
        settings = RECOGNIZER_SETTINGS.model_copy(
            update={"micro_batches": count, "gradient_clip": 1e9, "learning_rate": 1e-4}
        )
        trainer, sizes = RecognizerTrainer(settings, 3, 1, 0, SINGLE_PROCESS, runtime).eval(), []
        trainer.backbone.register_forward_pre_hook(lambda _, inputs, sizes=sizes: sizes.append(len(inputs[0])))
        results.append((trainer.train_step(batch)[0], trainer.state_dict()))
        assert sizes == [8 // count] * count
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
