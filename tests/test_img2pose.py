"""The img2pose network and its loader, with generated weights."""

import re
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from synthfaces.alignment.locator import Face
from synthfaces.core.errors import StudyError
from synthfaces.evaluation.estimators import load_pose_model, to_image_angles
from synthfaces.evaluation.measures import FRONTAL, NOSE_DEPTH, estimate_landmark_pose
from synthfaces.networks.img2pose import Img2PoseNetwork

# The official implementation's most confident face under these weights, in this project's sign convention.
EXPECTED_ANGLES = [16.2041, 19.0904, -31.7047]
EXPECTED_BOX = [32, 174, 39, 178]


def generate_state_dict():
    """Return deterministic weights under the keys of the released checkpoints, which follow torchvision 0.8."""
    state = {}
    with torch.device("meta"):
        templates = Img2PoseNetwork().state_dict()
    for key, template in templates.items():
        key = re.sub(r"(_blocks\.\d|head\.conv)(\.0)+", r"\1", key)
        values = np.random.default_rng(zlib.crc32(key.encode())).standard_normal(template.shape, np.float32)
        scaled = (
            values / template[0].numel() ** 0.5 if template.ndim > 1 else 0.1 * values + key.endswith(("weight", "var"))
        )
        state[f"module.{key}"] = torch.tensor(scaled * (0.1 if "bbox_pred" in key else 1)).to(template.dtype)
    return state


def save_test_model(directory):
    """Write a checkpoint and its pose statistics. Return the checkpoint's path and a test image."""
    torch.save({"fpn_model": generate_state_dict()}, directory / "img2pose_v1.pth")
    np.save(directory / "WIDER_train_pose_mean_v1.npy", [0.05, -0.1, 0.02, 0, 0, 9])
    np.save(directory / "WIDER_train_pose_stddev_v1.npy", [0.3, 0.5, 0.2, 0.1, 0.1, 0.3])
    pixels = np.random.default_rng(0).integers(256, size=(9, 7, 3), dtype=np.uint8)
    return directory / "img2pose_v1.pth", Image.fromarray(pixels).resize((140, 180), Image.Resampling.BILINEAR)


def test_pose_matches_official_implementation(tmp_path, runtime):
    weights, image = save_test_model(tmp_path)
    faces = [(image, Face(np.zeros((5, 2)), np.array(box), 1)) for box in (EXPECTED_BOX, [60, 90, 130, 170])]
    angles, other_angles = load_pose_model(weights, runtime)(faces)
    assert angles == pytest.approx(EXPECTED_ANGLES, abs=0.01)
    assert other_angles != pytest.approx(EXPECTED_ANGLES, abs=0.1)
    (tmp_path / "WIDER_train_pose_stddev_v1.npy").unlink()
    with pytest.raises(StudyError, match=r"needs one file such as WIDER_train_pose_stddev_v1\.npy"):
        load_pose_model(weights, runtime)


@pytest.mark.parametrize("rotation", 0.3 * np.eye(3))
def test_angle_signs_match_landmark_pose(rotation):
    """In camera coordinates, x points right, y down and z into the image."""
    landmarks_3d = np.column_stack([FRONTAL, [0, 0, -NOSE_DEPTH, 0, 0]])
    frontal, rotated = (
        estimate_landmark_pose(Rotation.from_rotvec(r).apply(landmarks_3d)[:, :2]) for r in (0 * rotation, rotation)
    )
    actual = to_image_angles(rotation, np.array([100, 100, 300, 300]), 400, 400)
    assert actual == pytest.approx(np.subtract(rotated, frontal), abs=1.5)
