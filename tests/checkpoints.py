"""Writes mock checkpoints in other projects' file formats."""

import argparse
import json
import pickle
import sys
import types
from unittest import mock

import h5py
import numpy as np
import onnx
import torch

from support import generate_reference_weights


def save_snapshot(path, generator_state, clamp=256):
    """Pickle a network as StyleGAN2-ADA does: each module is a call that would execute its source."""
    package, persistence = types.ModuleType("torch_utils"), types.ModuleType("torch_utils.persistence")

    def _reconstruct_persistent_obj(meta):
        raise AssertionError

    _reconstruct_persistent_obj.__module__, _reconstruct_persistent_obj.__qualname__ = (
        persistence.__name__,
        "_reconstruct_persistent_obj",
    )
    persistence._reconstruct_persistent_obj = _reconstruct_persistent_obj

    class Module:
        def __init__(self, state):
            children = {key.split(".")[0] for key in state if "." in key}
            self.state = {
                "_parameters": {key: value for key, value in state.items() if "." not in key},
                "_buffers": {},
                "_modules": {
                    name: Module({k.split(".", 1)[1]: v for k, v in state.items() if k.startswith(f"{name}.")})
                    for name in children
                },
                "bias_gain": 0.01,
                "conv_clamp": clamp,
            }

        def __reduce__(self):
            return _reconstruct_persistent_obj, ({"module_src": "raise SystemExit", "state": self.state},)

    with mock.patch.dict(sys.modules, {"torch_utils": package, "torch_utils.persistence": persistence}):
        path.write_bytes(pickle.dumps({"G_ema": Module(generator_state)}))


def save_legacy(checkpoint, path, **options):
    """Save in the format of torch before 1.6."""
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False, **options)


def save_reference_network(reference, name, path):
    """Save the network of reference/networks/NAME.json, wrapped as its `on_disk` field specifies."""
    description = reference / f"networks/{name}.json"
    state = generate_reference_weights(description)
    if name.startswith("stylegan2_ada"):
        return save_snapshot(path, state)
    if name.startswith("rosinality"):
        state = {"g_ema": state, **generate_reference_weights(description, "extra_entries")}
    elif name.startswith("adaface"):
        tensors = {f"model.{key}": value for key, value in state.items()} | {"head.kernel": torch.ones(2)}
        state = {"state_dict": tensors, "hyper_parameters": argparse.Namespace(lr=0.1), "best": np.float64(0.9)}
    elif name == "iresnet100":
        state = {"state_dict_backbone": state}
    elif name.endswith("hopenet"):
        state = {"params": state}
    return (save_legacy if name.startswith(("facenet", "rosinality")) else torch.save)(state, path)


def save_patch_model(path, inner_shape=(-1, 192), factor=1.0):
    """Save an ONNX recognizer with a dynamic batch axis, whose embedding is the image downscaled to 8 px."""
    helper, element_type = onnx.helper, onnx.TensorProto.FLOAT
    nodes = [
        helper.make_node("AveragePool", ["data"], ["patches"], kernel_shape=[14, 14], strides=[14, 14]),
        helper.make_node("Reshape", ["patches", "shape"], ["flat"]),
        helper.make_node("Mul", ["flat", "factor"], ["embedding"]),
    ]
    value_infos = [
        [helper.make_tensor_value_info(*spec)]
        for spec in (("data", element_type, ["None", 3, 112, 112]), ("embedding", element_type, None))
    ]
    constants = {"shape": np.array(inner_shape), "factor": np.float32(factor)}
    graph = helper.make_graph(
        nodes, "patches", *value_infos, [onnx.numpy_helper.from_array(v, k) for k, v in constants.items()]
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=7), path)


def save_keras(path, layers, weights):
    """Save a Keras model. `layers` are (name, class, config, input names), from the input layer to the output layer."""
    layer_configs = [
        {
            "name": name,
            "class_name": class_name,
            "config": config | {"name": name},
            "inbound_nodes": [[[i, 0, 0, {}] for i in inputs]],
        }
        for name, class_name, config, inputs in layers
    ]
    graph = {"layers": layer_configs, "input_layers": [[layers[0][0], 0, 0]], "output_layers": [[layers[-1][0], 0, 0]]}
    with h5py.File(path, "w") as file:
        file.attrs["model_config"] = json.dumps({"class_name": "Model", "config": graph})
        file.create_group("model_weights").attrs["layer_names"] = [name.encode() for name in weights]
        for name, tensors in weights.items():
            group = file.create_group(f"model_weights/{name}")
            group.attrs["weight_names"] = [f"{name}_1/{weight_name}:0".encode() for weight_name in tensors]
            for weight_name, tensor in tensors.items():
                group[f"{name}_1/{weight_name}:0"] = np.asarray(tensor, np.float32)


def save_blueness_model(path):
    """Save a mock FaceQnet, whose score is the mean of its first input channel divided by 255."""
    layers = [
        ("in", "InputLayer", {}, []),
        ("mean", "GlobalAveragePooling2D", {}, ["in"]),
        ("score", "Dense", {}, ["mean"]),
    ]
    save_keras(path, layers, {"score": {"kernel": [[1 / 255], [0], [0]]}})


def save_quality_model(path):
    """Save an ONNX model with the outputs `embedding` (channel means) and `quality` (the first channel's mean)."""
    helper = onnx.helper
    nodes = [
        helper.make_node("ReduceMean", ["crops"], ["embedding"], axes=[2, 3], keepdims=0),
        helper.make_node("Gather", ["embedding", "zero"], ["quality"], axis=1),
    ]
    value_infos = {"crops": ["n", 3, 16, 16], "embedding": ["n", 3], "quality": ["n"]}
    crops, *outputs = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, s) for name, s in value_infos.items()
    )
    graph = helper.make_graph(nodes, "q", [crops], outputs, [onnx.numpy_helper.from_array(np.array(0), "zero")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
