"""Checkpoints in other projects' formats, compared with those projects' reference outputs."""

import argparse
import pickle

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from checkpoints import save_keras, save_legacy, save_patch_model, save_reference_network
from support import TINY_RECOGNIZER, assert_close, create_noise_faceset, generate_reference_weights, load_tensors
from synthfaces.core.errors import StudyError
from synthfaces.core.resampling import normalize_pixels
from synthfaces.evaluation.estimators import Hopenet
from synthfaces.io.models.embedder import Embedder, load_recognizer
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.io.models.preprocessing import Preprocessing
from synthfaces.io.models.runtimes import KerasModel, export_onnx
from synthfaces.io.sources.pairs import read_bin
from synthfaces.methods.generators.loading import load_generator, load_snapshot_discriminator
from synthfaces.methods.generators.stylegan import TrainedGenerator
from synthfaces.methods.generators.stylegan.discriminator import StyleGanDiscriminator
from synthfaces.methods.generators.stylegan.losses import ThirdPlayer
from synthfaces.methods.generators.stylegan.training import InitialWeights, train_generator
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape
from synthfaces.networks.stylegan import StyleGan2
from test_reference_networks import assert_image_views_close

IRESNETS = ["iresnet50", "iresnet100", "adaface_ir50", "curricularface_ir101", "facexlib_arcface_ir_se50"]


@pytest.mark.parametrize("name", [*IRESNETS, "facenet_inception_resnet_v1"])
def test_recognizer_matches_reference(reference, runtime, tmp_path, name):
    save_reference_network(reference, name, tmp_path / "model")
    expected = load_tensors(reference / f"networks/{name}.npz")
    if name.startswith("facexlib"):
        # The reference passed its images to this network unchanged, although it was trained on BGR.
        expected["image"] = expected["image"].flip(3)
    assert_close(Embedder(tmp_path / "model", runtime)(expected["image"].numpy()), F.normalize(expected["embedding"]))
    if name in IRESNETS:
        images = normalize_pixels(expected["image"][:2]).requires_grad_()
        embeddings, bns_losses = ThirdPlayer(load_iresnet(tmp_path / "model"), 2, 64).embed_with_bns(images)
        assert_close(F.normalize(embeddings), F.normalize(expected["embedding"][:2]))
        assert torch.autograd.grad(bns_losses.mean(), images)[0].norm() > 0


def test_cvlface_defaults_to_rgb_and_colour_overrides_it(reference, runtime, tmp_path):
    state = generate_reference_weights(reference / "networks/adaface_ir50.json")
    save_file({f"model.net.{key}": value for key, value in state.items()}, tmp_path / "model.safetensors")
    expected = load_tensors(reference / "networks/adaface_ir50.npz")
    rgb = expected["image"].numpy()
    assert_close(Embedder(tmp_path / "model.safetensors", runtime)(rgb[..., ::-1].copy()), expected["embedding"])
    assert_close(
        Embedder(tmp_path / "model.safetensors", runtime, Preprocessing(colour="bgr"))(rgb), expected["embedding"]
    )


@pytest.mark.parametrize("prefix", ["features.module.", "module.features."])
@torch.no_grad()
def test_magface_input_is_bgr_in_unit_range(runtime, tmp_path, prefix):
    network = IResNet(IResNetShape(**TINY_RECOGNIZER))
    crops = torch.randint(256, (8, 32, 32, 3), dtype=torch.uint8)
    training_input = crops.flip(3).permute(0, 3, 1, 2) / 255
    for _ in range(30):
        network(training_input)
    state = {prefix + key: value for key, value in network.state_dict().items()} | {"module.fc.weight": torch.ones(2)}
    torch.save({"epoch": 25, "state_dict": state}, tmp_path / "magface_epoch_00025.pth")
    for module in network.modules():
        module.eps = 2e-5
    expected = F.normalize(network.eval()(training_input))
    assert_close(Embedder(tmp_path / "magface_epoch_00025.pth", runtime)(crops.numpy()), expected)
    assert load_iresnet(tmp_path / "magface_epoch_00025.pth").shape.dropout == 0.4


@pytest.mark.parametrize("kind", ["native", "arcface_torch", "edgeface", "facenet"])
@torch.no_grad()
def test_preprocessing_applies_to_every_architecture(shared, tmp_path, kind):
    path = shared / "models/edgeface_xs.safetensors" if kind == "edgeface" else tmp_path / "model"
    if kind == "native":
        IResNet(IResNetShape(**TINY_RECOGNIZER)).save(path)
    elif kind == "arcface_torch":
        torch.save(IResNet(IResNetShape(**TINY_RECOGNIZER)).state_dict(), path)
    elif kind == "facenet":
        save_reference_network(shared / "reference", "facenet_inception_resnet_v1", path)
    default, overridden = (
        load_recognizer(path, preprocessing, 1)
        for preprocessing in (Preprocessing(), Preprocessing(colour="bgr", pixels="0..1"))
    )
    images = torch.rand(2, 3, default.input_size, default.input_size) * 2 - 1
    converted = (images.flip(1) + 1) / 2 * (128 / 127.5 if kind == "facenet" else 1)
    assert_close(overridden.network.eval()(images), default.network.eval()(converted))
    if kind in ("edgeface", "facenet"):
        with pytest.raises(StudyError, match="'dropout' would have no effect"):
            load_recognizer(path, Preprocessing(dropout=0.3), 1)
    else:
        assert load_iresnet(path, Preprocessing(dropout=0.3)).dropout.p == 0.3


@pytest.mark.parametrize("inner_shape", [[1, 192], [1, -1], [-1, 192]])
def test_onnx_model_with_fixed_internal_batch_size(runtime, tmp_path, inner_shape):
    save_patch_model(tmp_path / "vit.onnx", inner_shape)
    crops = np.random.default_rng(0).integers(256, size=(5, 8, 8, 3), dtype=np.uint8).repeat(14, 1).repeat(14, 2)
    expected = F.normalize(normalize_pixels(torch.from_numpy(crops[:, ::14, ::14])).flatten(1))
    assert_close(Embedder(tmp_path / "vit.onnx", runtime)(crops), expected)


def test_onnx_model_matches_reference(reference, runtime, tmp_path):
    expected, model = (
        load_tensors(reference / "files/onnx/expected.npz"),
        onnx.load(reference / "files/onnx/recogniser.onnx"),
    )
    embedder = Embedder(reference / "files/onnx/recogniser.onnx", runtime)
    assert_close(embedder(expected["image"].numpy()), F.normalize(expected["embedding"]))

    # Like a model converted from MXNet, it scales the pixels itself and has a fixed batch size.
    for name, value in ("mean", 127.5), ("scale", 1 / 127.5):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
    model.graph.node.insert(0, onnx.helper.make_node("Mul", ["centred", "scale"], ["data"]))
    model.graph.node.insert(0, onnx.helper.make_node("Sub", ["pixels", "mean"], ["centred"]))
    model.graph.input[0].name = "pixels"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    onnx.save(model, tmp_path / "mxnet.onnx")
    assert_close(
        Embedder(tmp_path / "mxnet.onnx", runtime)(expected["image"].numpy()), F.normalize(expected["embedding"])
    )


def test_onnx_export_preserves_embeddings(runtime, tmp_path):
    IResNet(IResNetShape(**TINY_RECOGNIZER)).save(tmp_path / "model.safetensors")
    export_onnx(tmp_path / "model.safetensors", tmp_path / "model.onnx")
    crops = np.random.default_rng(0).integers(256, size=(5, 32, 32, 3), dtype=np.uint8)
    assert_close(*(Embedder(tmp_path / f"model.{suffix}", runtime)(crops) for suffix in ("onnx", "safetensors")))
    assert str(tmp_path.parent).encode() not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("name", "stride"),
    [
        ("stylegan2_ada_g128_conditional", 3),
        ("stylegan2_ada_g256", 5),
        ("rosinality_g256", 5),
        ("interfacegan_stylegan1_1024", 17),
    ],
)
@torch.no_grad()
def test_generator_matches_reference(reference, runtime, tmp_path, name, stride):
    save_reference_network(reference, name, tmp_path / "model")
    generator = runtime.move_to_device(load_generator(tmp_path / "model"))
    expected = load_tensors(reference / f"networks/{name}.npz")
    noise, w = generator.synthesis.get_constant_noise(), generator.mapping(expected["z"], expected.get("label"))
    assert_close(w, expected["w"])
    assert_image_views_close(generator.synthesis(w, noise), expected, "image_psi1", stride)
    if "wp_psi07" in expected:
        assert_close(generator.mapping.truncate(w, 0.7), expected["wp_psi07"][:, 0])
    else:
        assert_image_views_close(
            generator.synthesis(generator.mapping.truncate(w, 0.75), noise), expected, "image_psi075", stride
        )
    mixed = w[torch.arange(generator.synthesis.style_count) % len(w)][None]
    assert_image_views_close(generator.synthesis(mixed, noise), expected, "image_mixed", stride)


def test_rosinality_training_checkpoint_gets_w_avg_and_noise(reference, tmp_path):
    full_state = generate_reference_weights(reference / "networks/rosinality_g256.json")
    state = {key: value for key, value in full_state.items() if not key.startswith("noises.")}
    torch.save(
        {"g": {}, "g_ema": state, "args": argparse.Namespace(size=256), "ada_aug_p": 0.1}, tmp_path / "550000.pt"
    )
    generator = load_generator(tmp_path / "550000.pt")
    mapping, noise = generator.mapping, generator.synthesis.get_constant_noise()
    assert [layer.shape for layer in noise] == [full_state[f"noises.noise_{n}"].shape[2:] for n in range(13)]
    assert_close(mapping.w_avg, mapping(torch.randn(5000, 512), None).mean(dim=0), 0.05)


@pytest.mark.parametrize("name", ["idnet", "unconditional"])
@torch.no_grad()
def test_snapshot_matches_reference(reference, name):
    path = reference / f"files/snapshots/{name}-network-snapshot-000200.pkl"
    generator, expected = load_generator(path), load_tensors(reference / f"files/snapshots/{name}-expected.npz")
    noise, w = generator.synthesis.get_constant_noise(), generator.mapping(expected["z"], expected.get("label"))
    assert_close(generator.synthesis(w, noise), expected["image"])
    assert_close(generator.synthesis(generator.mapping.truncate(w, 0.75), noise), expected["image_psi075"])
    if generator.classes:
        discriminator = StyleGanDiscriminator(generator.shape, len(generator.classes))
        discriminator.load_state_dict(load_snapshot_discriminator(path))
        assert_close(discriminator(expected["image"], expected["label"]), expected["logits"])


@torch.no_grad()
def test_training_starts_from_unconditional_snapshot(reference, runtime, training_directories, tmp_path):
    snapshot = reference / "files/snapshots/unconditional-network-snapshot-000200.pkl"
    settings = TrainedGenerator(train_on="x", start_from="y", epochs=1, batch_size=4, learning_rate=1e-9)
    with torch.enable_grad():
        train_generator(
            create_noise_faceset(tmp_path / "set", "aabb"),
            settings,
            InitialWeights(snapshot),
            0,
            runtime,
            training_directories,
            tmp_path / "out",
        )
    generator = StyleGan2.load(tmp_path / "out")
    expected = load_tensors(reference / "files/snapshots/unconditional-expected.npz")
    assert generator.classes == ["a", "b"]
    assert_close(
        generator(expected["z"], torch.tensor([0, 1, 0, 1]), generator.synthesis.get_constant_noise()),
        expected["image"],
    )


def test_hopenet_matches_reference(reference, runtime, tmp_path):
    save_reference_network(reference, "facexlib_hopenet", tmp_path / "model")
    expected = load_tensors(reference / "networks/facexlib_hopenet.npz")
    assert_close(Hopenet(tmp_path / "model", runtime).predict_angles(expected["image"].float()), expected["angles"])


def test_keras_resnet_layers_match_torch(tmp_path):
    kernel, dense, x = torch.randn(4, 3, 3, 3), torch.randn(4, 1), torch.randn(2, 3, 8, 8)
    norm = {weight_name: torch.rand(4) + 0.5 for weight_name in ("moving_mean", "moving_variance", "gamma", "beta")}
    layers = [
        ("in", "InputLayer", {}, []),
        ("conv", "Conv2D", {"padding": "same", "kernel_size": [3, 3], "strides": [2, 2]}, ["in"]),
        ("conv/bn", "BatchNormalization", {"epsilon": 0.001}, ["conv"]),
        ("relu", "Activation", {"activation": "relu"}, ["conv/bn"]),
        ("add", "Add", {}, ["relu", "conv"]),
        ("pool", "MaxPooling2D", {"padding": "valid", "pool_size": [4, 4], "strides": [4, 4]}, ["add"]),
        ("flat", "Flatten", {}, ["pool"]),
        ("drop", "Dropout", {"rate": 0.5}, ["flat"]),
        ("score", "Dense", {"activation": "linear"}, ["drop"]),
    ]
    save_keras(
        tmp_path / "m.h5",
        layers,
        {"conv": {"kernel": kernel.permute(2, 3, 1, 0)}, "conv/bn": norm, "score": {"kernel": dense}},
    )
    y = F.conv2d(F.pad(x, [0, 1, 0, 1]), kernel, stride=2)
    expected = (F.batch_norm(y, *norm.values(), eps=0.001).relu() + y).amax(dim=(2, 3)) @ dense
    assert_close(KerasModel(tmp_path / "m.h5", x.device)(x.permute(0, 2, 3, 1)), expected)

    save_keras(tmp_path / "m.h5", [layers[0], ("code", "Lambda", {"function": ["x"]}, ["in"])], {"code": {}})
    with pytest.raises(StudyError, match="has a Lambda layer"):
        KerasModel(tmp_path / "m.h5", x.device)(x)


@pytest.mark.parametrize(
    "save", [torch.save, save_legacy, lambda payload, path: path.write_bytes(pickle.dumps(payload))]
)
@pytest.mark.parametrize("load", [load_iresnet, load_generator, read_bin])
def test_loading_never_executes_code(tmp_path, save, load):
    class CodePayload:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    save({"G_ema": CodePayload(), "conv1.weight": CodePayload()}, tmp_path / "model.pt")
    with pytest.raises(StudyError, match=r"model\.pt"):
        load(tmp_path / "model.pt")
    assert not (tmp_path / "executed").exists()


def test_invalid_checkpoint_error_names_file_and_cause(reference, runtime, tmp_path):
    snapshot, file = reference / "files/snapshots/idnet-network-snapshot-000200.pkl", tmp_path / "model.pth"
    with pytest.raises(StudyError, match=r"000200\.pkl is not a torch or safetensors file"):
        Embedder(snapshot, runtime)
    torch.save(IResNet(IResNetShape(**TINY_RECOGNIZER)).state_dict(), file)
    with pytest.raises(StudyError, match=r"model\.pth is not a generator"):
        load_generator(file)
    for content, cause in [
        (file.read_bytes()[:5000], "damaged"),
        (b"<!DOCTYPE html><title>Virus scan warning", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1", "a Git LFS pointer"),
        (b"", "not a torch or safetensors file"),
    ]:
        file.write_bytes(content)
        with pytest.raises(StudyError, match=rf"model\.pth is {cause}"):
            Embedder(file, runtime)
