"""Pretrained estimators of head pose (Hopenet, img2pose), age (C3AE) and ImageNet features."""

from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation
from torch import Tensor, nn
from torchvision.models import resnet50
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet
from torchvision.transforms.functional import to_tensor

from synthfaces.alignment.locator import Face
from synthfaces.core.errors import StudyError
from synthfaces.core.images import decode_image, resize_image
from synthfaces.core.runtime import Runtime
from synthfaces.io.models.checkpoints import extract_state_dict, load_state_dict, read_checkpoint, strip_prefix
from synthfaces.io.models.runtimes import KerasModel
from synthfaces.networks.img2pose import Img2PoseNetwork

BATCH_SIZE = 32
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# The usual crop size. Upscaling to ImageNet's 224 px would add time and no information.
FEATURE_INPUT_SIZE = 112
HOPENET_BIN_COUNT = 66
IMG2POSE_SIGNATURE_KEY = "roi_heads.box_predictor.dof_pred.0.weight"
# A proposal with a lower IoU with the detector's box may show another face.
MIN_OVERLAP = 0.3

# Unaligned images, each with the face that was detected in it.
LocatedFaces = Sequence[tuple[Image.Image, Face]]
# Returns each face's yaw, pitch and roll in degrees.
PoseModel = Callable[[LocatedFaces], list[list[float]]]


def crop_patches(faces: LocatedFaces, boxes: Sequence[np.ndarray], size: int, runtime: Runtime) -> Tensor:
    """Crop one box from each image, padded with black. Return float32 RGB in [0, 255] of shape (N, size, size, 3)."""
    patches = [
        image.crop(tuple(box.round().tolist())).resize((size, size), Image.Resampling.BILINEAR)
        for (image, _), box in zip(faces, boxes, strict=True)
    ]
    return torch.from_numpy(np.array(patches)).to(runtime.device).float()


def _expand_box(box: np.ndarray, margin: float) -> np.ndarray:
    return box + np.array([-margin, -margin, margin, margin])


def _normalize_for_imagenet(pixels: Tensor) -> Tensor:
    """Convert RGB in [0, 255] of shape (N, H, W, 3) to standardized floats of shape (N, 3, H, W)."""
    images = pixels / 255
    return ((images - images.new_tensor(IMAGENET_MEAN)) / images.new_tensor(IMAGENET_STD)).permute(0, 3, 1, 2)


class Hopenet:
    """Hopenet (Ruiz et al., 2018) on facexlib's weights: a ResNet-50 that classifies each angle into 3° bins."""

    def __init__(self, path: Path, runtime: Runtime) -> None:
        state, self.runtime = extract_state_dict(read_checkpoint(path)), runtime
        if "fc_yaw.weight" not in state:
            raise StudyError(f"{path} is neither Hopenet as facexlib saves it nor img2pose")
        self.network = resnet50()
        self.network.fc = nn.Linear(2048, 3 * HOPENET_BIN_COUNT)
        trunk = {key: value for key, value in state.items() if not key.startswith("fc_")}
        heads = {
            f"fc.{name}": torch.cat([state[f"fc_{angle}.{name}"] for angle in ("yaw", "pitch", "roll")])
            for name in ("weight", "bias")
        }
        load_state_dict(self.network, trunk | heads, path, "Hopenet")
        runtime.move_to_device(self.network).eval()

    @torch.inference_mode()
    def predict_angles(self, patches: Tensor) -> Tensor:
        """Return yaw, pitch and roll in degrees, of shape (N, 3), for `crop_patches` of 224 px."""
        probabilities = self.network(_normalize_for_imagenet(patches)).view(-1, 3, HOPENET_BIN_COUNT).softmax(dim=2)
        return 3 * (probabilities * torch.arange(HOPENET_BIN_COUNT, device=patches.device)).sum(dim=2) - 99

    def __call__(self, faces: LocatedFaces) -> list[list[float]]:
        angles = []
        for batch in batched(faces, BATCH_SIZE):
            boxes = [_expand_box(face.box, 10) for _, face in batch]
            angles += self.predict_angles(crop_patches(batch, boxes, 224, self.runtime)).tolist()
        return angles


def _load_pose_statistic(weights_path: Path, name: str) -> np.ndarray:
    if len(paths := list(weights_path.parent.glob(f"[!.]*pose_{name}*.npy"))) != 1:
        raise StudyError(
            f"{weights_path} needs one file such as WIDER_train_pose_{name}_v1.npy beside it, as in its download"
        )
    try:
        return np.load(paths[0]).astype(float).reshape(6)
    except (ValueError, EOFError, AttributeError) as error:
        raise StudyError(f"{paths[0]} is not img2pose's six numbers") from error


def to_image_angles(rotation_vector: np.ndarray, proposal: np.ndarray, height: int, width: int) -> list[float]:
    """Convert a rotation for a camera aimed at the box `proposal` to one for the whole image.

    Returns:
        Yaw, pitch and roll in degrees, with the signs of `estimate_landmark_pose`.
    """
    box_center = np.floor(proposal[:2] + (proposal[2:] - proposal[:2]) // 2)
    shear = np.eye(3)
    shear[:2, 2] = (box_center - [width // 2, height // 2]) / (width + height)
    rotation = Rotation.from_matrix(shear @ Rotation.from_rotvec(rotation_vector).as_matrix())
    pitch, yaw, roll = rotation.inv().as_euler("xyz", degrees=True)
    return [yaw, pitch, -roll]


class Img2Pose:
    """img2pose (Albiero et al., 2021), the SymFace paper's pose model. Its two statistics files lie beside `path`."""

    def __init__(self, path: Path, state: dict[str, torch.Tensor], runtime: Runtime) -> None:
        self.mean, self.std = _load_pose_statistic(path, "mean"), _load_pose_statistic(path, "stddev")
        self.network, self.device = Img2PoseNetwork(), runtime.device
        # `state` has no version metadata, so torchvision converts the keys of its older layout.
        load_state_dict(self.network, state, path, "img2pose with a ResNet-18")
        self.network.to(self.device).eval()

    @torch.inference_mode()
    def __call__(self, faces: LocatedFaces) -> list[list[float]]:
        angles = []
        # One image at a time, since the padding of a batch would change the result.
        for image, face in faces:
            pixels = to_tensor(image).to(self.device)
            proposal, pose, size = self.network(pixels, pixels.new_tensor(face.box), MIN_OVERLAP)
            rotation_vector = (pose.cpu().numpy() * self.std + self.mean)[:3]
            angles.append(to_image_angles(rotation_vector, proposal.cpu().numpy(), *size))
        return angles


def load_pose_model(path: Path, runtime: Runtime) -> PoseModel:
    """Load img2pose or Hopenet, whichever the checkpoint at `path` holds."""
    checkpoint = read_checkpoint(path)
    match = strip_prefix(extract_state_dict(checkpoint.get("fpn_model", checkpoint)), IMG2POSE_SIGNATURE_KEY)
    return Img2Pose(path, match[1], runtime) if match else Hopenet(path, runtime)


class C3ae:
    """C3AE (Zhang et al., 2019): estimates age in years from three nested BGR crops."""

    def __init__(self, path: Path, runtime: Runtime) -> None:
        self.model, self.runtime = KerasModel(path, runtime.device), runtime

    @staticmethod
    def _get_boxes(face: Face) -> list[np.ndarray]:
        (width, height), nose = face.box[2:] - face.box[:2], np.tile(face.landmarks[2], 2)
        return [
            _expand_box(face.box, abs(width - height)),
            _expand_box(nose, max(1, nose[1] - face.box[1])),
            _expand_box(nose, width / 2),
        ]

    def __call__(self, faces: LocatedFaces) -> list[float]:
        ages = []
        for batch in batched(faces, BATCH_SIZE):
            boxes_by_scale = zip(*(self._get_boxes(face) for _, face in batch), strict=True)
            inputs = [crop_patches(batch, boxes, 64, self.runtime).flip(3) for boxes in boxes_by_scale]
            ages += self.model(*inputs)[:, 0].tolist()
        return ages


class ResNetFeatureExtractor:
    """An ImageNet ResNet as a feature space. Unlike a recognizer, it is sensitive to pose, light and texture."""

    def __init__(self, path: Path, runtime: Runtime) -> None:
        if not (match := strip_prefix(extract_state_dict(read_checkpoint(path)), "layer4.0.downsample.0.weight")):
            raise StudyError(f"{path} is not a ResNet as torchvision or timm save it")
        state = {key: value for key, value in match[1].items() if not key.startswith("fc.")}
        depths = [len({key.split(".")[1] for key in state if key.startswith(f"layer{n}.")}) for n in range(1, 5)]
        network = ResNet(Bottleneck if "layer1.0.conv3.weight" in state else BasicBlock, depths)
        network.fc = nn.Identity()
        load_state_dict(network, state, path, "a ResNet as torchvision or timm save it")
        self.network, self.runtime = runtime.move_to_device(network).eval(), runtime

    @torch.inference_mode()
    def __call__(self, encoded_images: Iterable[bytes]) -> np.ndarray:
        """Return the pooled features as float32 of shape (N, D)."""
        features = []
        for batch in batched(encoded_images, BATCH_SIZE):
            pixels = np.array([np.asarray(resize_image(decode_image(data), FEATURE_INPUT_SIZE)) for data in batch])
            with self.runtime.autocast():
                features.append(self.network(_normalize_for_imagenet(torch.from_numpy(pixels).to(self.runtime.device))))
        return torch.cat(features).float().cpu().numpy()
