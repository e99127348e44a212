"""Face detectors: MTCNN (Zhang et al., 2016), RetinaFace (Deng et al., 2020), and an upright-face classifier."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import facenet_pytorch
import numpy as np
import torch
import torch.nn.functional as F
from facenet_pytorch import ONet, PNet, RNet
from torch import Tensor, nn
from torchvision.models import resnet50
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.ops import batched_nms, roi_align

from synthfaces.alignment.warp import TEMPLATE
from synthfaces.core.errors import StudyError
from synthfaces.core.runtime import Runtime, copy_to_device
from synthfaces.io.models.checkpoints import extract_state_dict, load_state_dict, read_checkpoint, strip_prefix

WEIGHTS_DIRECTORY = Path(facenet_pytorch.__file__).parent / "data"
PNET_CELL_SIZE = 12
PNET_STRIDE = 2
PYRAMID_FACTOR = 0.709
PNET_THRESHOLD = 0.6
RNET_THRESHOLD = 0.7
ONET_THRESHOLD = 0.7
# Pruning: the proposals to refine first, the score from which a face covers others, and the area that it must cover.
FIRST_PROPOSAL_COUNT = 2
COVERING_FACE_SCORE = 0.99
COVERED_FRACTION = 0.5
# On a CPU, throughput is highest while the activations of a batch fit in the cache.
PATCH_BATCH_SIZE = {"cpu": 32, "cuda": 4096}

# Thresholds of `UprightClassifier`. An error is the mean landmark distance from the template, in crop widths.
UPRIGHT_CONFIDENT_SCORE = 0.99
UPRIGHT_CONFIDENT_ERROR = 0.04
UPRIGHT_MAX_ERROR = 0.08

# RetinaFace.
MEAN_BGR = (104.0, 117.0, 123.0)
# The stride and the two anchor sizes of each level, in pixels.
PYRAMID_LEVELS = ((8, (16, 32)), (16, (64, 128)), (32, (256, 512)))
CENTER_VARIANCE = 0.1
SIZE_VARIANCE = 0.2
SCORE_THRESHOLD = 0.8
NMS_THRESHOLD = 0.4
MOBILENET_STRIDES = ((2, 1, 2, 1, 2, 1), (2, 1, 1, 1, 1, 1), (2, 1))


@dataclass
class Detections:
    """One row per face in a batch of images.

    Attributes:
        image_index: The index of the face's image, int64 (F,).
        box: Left, top, right and bottom edges, (F, 4).
        landmarks: The x and y of five points, (F, 5, 2).
        score: The detector's confidence, (F,).
    """

    image_index: Tensor
    box: Tensor
    landmarks: Tensor
    score: Tensor


def suppress_non_maxima(boxes: Tensor, scores: Tensor, image_index: Tensor, iou_threshold: float) -> Tensor:
    """Apply non-maximum suppression within each image, and return the kept indices by descending score.

    torchvision separates images by a coordinate offset that assumes non-negative coordinates. The boxes are shifted
    first, since otherwise a box across the top or left edge could suppress a face in another image.
    """
    shift = boxes.min().floor() if len(boxes) else 0
    return batched_nms(boxes.double() - shift, scores.double(), image_index, iou_threshold)


def _get_box_sizes(boxes: Tensor) -> Tensor:
    return boxes[:, 2:] - boxes[:, :2]


def _apply_offsets(boxes: Tensor, offsets: Tensor) -> Tensor:
    return boxes + offsets * _get_box_sizes(boxes).repeat(1, 2)


def _expand_to_squares(boxes: Tensor) -> Tensor:
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    half_size = _get_box_sizes(boxes).amax(dim=1, keepdim=True) / 2
    return torch.cat([centers - half_size, centers + half_size], dim=1)


def _compute_intersections(boxes: Tensor, other_boxes: Tensor) -> Tensor:
    corner = torch.maximum(boxes[:, None, :2], other_boxes[None, :, :2])
    return (torch.minimum(boxes[:, None, 2:], other_boxes[None, :, 2:]) - corner).clamp(min=0).prod(dim=2)


def _is_suppressed(boxes: Tensor, scores: Tensor, image_index: Tensor) -> Tensor:
    """Return a mask of suppressed boxes. Overlap is relative to the smaller box, which removes nested detections."""
    areas = _get_box_sizes(boxes).prod(dim=1)
    overlaps = _compute_intersections(boxes, boxes) > 0.7 * torch.minimum(areas[:, None], areas[None])
    rank = scores.argsort(descending=True, stable=True).argsort()
    return (overlaps & (image_index[:, None] == image_index[None]) & (rank[None] < rank[:, None])).any(dim=1)


def _is_covered(boxes: Tensor, image_index: Tensor, faces: Detections) -> Tensor:
    """Return a mask of the proposals that lie mostly inside a confident detection, or frame it."""
    intersections, areas = _compute_intersections(boxes, faces.box), _get_box_sizes(boxes).prod(dim=1)[:, None]
    is_confident_face = (image_index[:, None] == faces.image_index) & (faces.score > COVERING_FACE_SCORE)
    return ((intersections > COVERED_FRACTION * areas) & is_confident_face).any(dim=1)


def _select_faces(faces: Detections) -> Detections:
    kept = ~_is_suppressed(faces.box, faces.score, faces.image_index)
    return Detections(*(column[kept].cpu() for column in vars(faces).values()))


@cache
def _get_pooling_matrix(input_size: int, output_size: int, channels: int, device: torch.device) -> Tensor:
    """Return the (input_size * channels, output_size * channels) weights of area pooling along interleaved pixels."""
    weights = F.adaptive_avg_pool1d(torch.eye(input_size), output_size)
    return torch.kron(weights.contiguous(), torch.eye(channels)).to(device)


def _pool_areas(pixels: Tensor, size: int) -> Tensor:
    """Pool uint8 (N, H, W, 3) to float32 (N, 3, size, size). On a CPU this is faster than `F.interpolate`."""
    (_, height, width, _), device = pixels.shape, pixels.device
    rows = _get_pooling_matrix(height, size, 1, device).T @ pixels.flatten(2).float()
    return (rows @ _get_pooling_matrix(width, size, 3, device)).unflatten(2, (size, 3)).permute(0, 3, 1, 2)


def _load_pretrained(network_class: type[nn.Module]) -> nn.Module:
    # facenet-pytorch would call torch.load, which now rejects the legacy format of its files.
    network = network_class(pretrained=False)
    network.load_state_dict(read_checkpoint(WEIGHTS_DIRECTORY / f"{network_class.__name__.lower()}.pt"))
    return network


class Mtcnn:
    """A batched face detector. It always runs in fp32: landmarks need the precision, and the networks are small."""

    has_pyramid = True

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime.with_fp32()
        self.pnet, self.rnet, self.onet = (
            runtime.move_to_device(_load_pretrained(net)).eval() for net in (PNet, RNet, ONet)
        )

    @torch.inference_mode()
    def __call__(self, pixels: Tensor, min_face: float, prune: bool = False) -> Detections:
        """Detect faces, and return them on the CPU.

        Args:
            pixels: RGB images, uint8 (N, H, W, 3).
            min_face: The minimum face size in pixels.
            prune: Refine the best proposals first, and skip those that a resulting face covers, since most
                proposals lie on the main face. Each pyramid level is then also resized from the previous one.
        """
        images = (pixels.to(self.runtime.device).permute(0, 3, 1, 2) - 127.5) / 128
        image_index, boxes = self._propose_boxes(images, min_face, prune)
        images = images.contiguous()
        if not prune:
            return _select_faces(self._refine_proposals(images, image_index, boxes))
        # Proposals come in descending order of score.
        rank = F.one_hot(image_index, len(images)).cumsum(0).gather(1, image_index[:, None])[:, 0]
        is_first = rank <= FIRST_PROPOSAL_COUNT
        first = self._refine_proposals(images, image_index[is_first], boxes[is_first])
        remaining = ~is_first & ~_is_covered(boxes, image_index, first)
        second = self._refine_proposals(images, image_index[remaining], boxes[remaining])
        return _select_faces(Detections(*map(torch.cat, zip(vars(first).values(), vars(second).values(), strict=True))))

    def _refine_proposals(self, images: Tensor, image_index: Tensor, boxes: Tensor) -> Detections:
        offsets, scores = self._run_on_regions(self.rnet, 24, images, image_index, boxes)
        kept = (scores[:, 1] > RNET_THRESHOLD).nonzero()[:, 0]
        kept = kept[suppress_non_maxima(boxes[kept], scores[kept, 1], image_index[kept], 0.7)]
        image_index, boxes = image_index[kept], _expand_to_squares(_apply_offsets(boxes[kept], offsets[kept]))

        offsets, points, scores = self._run_on_regions(self.onet, 48, images, image_index, boxes)
        landmarks = boxes[:, None, :2] + points.unflatten(1, (2, 5)).mT * _get_box_sizes(boxes)[:, None] - 0.5
        kept = scores[:, 1] > ONET_THRESHOLD
        return Detections(image_index[kept], _apply_offsets(boxes, offsets)[kept], landmarks[kept], scores[kept, 1])

    def _propose_boxes(self, images: Tensor, min_face: float, from_previous_level: bool) -> tuple[Tensor, Tensor]:
        height, width = images.shape[2:]
        levels = []
        scale = PNET_CELL_SIZE / min_face
        while min(height, width) * scale >= PNET_CELL_SIZE:
            size = int(height * scale + 1), int(width * scale + 1)
            level = F.interpolate(images, size, mode="area")
            images = level if from_previous_level else images
            offsets, probabilities = self.pnet(level)
            image_index, row, column = (probabilities[:, 1] >= PNET_THRESHOLD).nonzero().unbind(dim=1)
            corner = torch.stack([column, row], dim=1) * PNET_STRIDE
            boxes = torch.cat([corner, corner + PNET_CELL_SIZE], dim=1) / scale
            scores = probabilities[image_index, 1, row, column]
            kept = suppress_non_maxima(boxes, scores, image_index, 0.5)
            levels.append((image_index[kept], boxes[kept], scores[kept], offsets[image_index, :, row, column][kept]))
            scale *= PYRAMID_FACTOR
        image_index, boxes, scores, offsets = (torch.cat(region_batch) for region_batch in zip(*levels, strict=True))
        kept = suppress_non_maxima(boxes, scores, image_index, 0.7)
        return image_index[kept], _expand_to_squares(_apply_offsets(boxes[kept], offsets[kept]))

    def _run_on_regions(
        self, net: nn.Module, size: int, images: Tensor, image_index: Tensor, boxes: Tensor
    ) -> list[Tensor]:
        regions = torch.cat([image_index[:, None], boxes], dim=1)
        if not len(regions):
            # The networks reject an empty batch, but the later stages need their output shapes.
            return [output[:0] for output in net(images.new_zeros(1, 3, size, size))]

        def run_batch(region_batch: Tensor) -> tuple[Tensor, ...]:
            patches = roi_align(images, region_batch, [size, size], aligned=True)
            return net(patches.contiguous(memory_format=torch.channels_last))

        outputs = self.runtime.run_inference(run_batch, regions.split(PATCH_BATCH_SIZE[images.device.type]))
        return [torch.cat(output) for output in zip(*outputs, strict=True)]


class UprightClassifier:
    """Tests whether aligned crops are upright. O-Net accepts many rotated faces, but scores the upright one higher."""

    def __init__(self, runtime: Runtime) -> None:
        self.mtcnn = Mtcnn(runtime)
        self.template = torch.from_numpy((TEMPLATE + 0.5) / 112).float().to(runtime.device)

    @torch.inference_mode()
    def __call__(self, crops: np.ndarray | Tensor) -> np.ndarray:
        """Return a boolean mask (N,) of the upright faces among uint8 crops (N, H, W, 3)."""
        pixels = copy_to_device(torch.as_tensor(crops), self.template.device)
        batches = pixels.split(PATCH_BATCH_SIZE[pixels.device.type])
        patches = (torch.cat([_pool_areas(batch, 48) for batch in batches]) - 127.5) / 128
        score, error = self._score_patches(patches)
        upright = (score > ONET_THRESHOLD) & (error < UPRIGHT_MAX_ERROR)
        uncertain = upright & ((score < UPRIGHT_CONFIDENT_SCORE) | (error > UPRIGHT_CONFIDENT_ERROR))
        if uncertain.any():
            rotated = torch.cat([patches[uncertain].rot90(turns, (2, 3)) for turns in (1, 2, 3)])
            upright[uncertain] = score[uncertain] > self._score_patches(rotated)[0].view(3, -1).amax(dim=0)
        return upright.cpu().numpy()

    def _score_patches(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        batches = patches.contiguous(memory_format=torch.channels_last).split(PATCH_BATCH_SIZE[patches.device.type])
        _, points, scores = map(
            torch.cat, zip(*self.mtcnn.runtime.run_inference(self.mtcnn.onet, batches), strict=True)
        )
        return scores[:, 1], (points.unflatten(1, (2, 5)).mT - self.template).norm(dim=2).mean(dim=1)


class RetinaFace:
    """A face detector that runs the state dict at `path` with functional operations.

    facexlib itself requires a desktop build of OpenCV, which headless cluster nodes cannot load.
    """

    # A single pass detects faces of all sizes, without an image pyramid.
    has_pyramid = False

    def __init__(self, path: Path, runtime: Runtime) -> None:
        stripped = strip_prefix(extract_state_dict(read_checkpoint(path)), "fpn.output1.0.weight")
        if stripped is None:
            raise StudyError(f"{path} is not a RetinaFace detector in facexlib's format")
        self.device, self.resnet = runtime.device, None
        self.state = {key: value.to(self.device) for key, value in stripped[1].items()}
        if backbone := strip_prefix(stripped[1], "layer1.0.conv1.weight"):
            self.resnet = IntermediateLayerGetter(resnet50(), {f"layer{n}": str(n) for n in (2, 3, 4)})
            load_state_dict(self.resnet, backbone[1], path, "RetinaFace")
            runtime.move_to_device(self.resnet).eval()
        self.negative_slope = 0.0 if backbone else 0.1

    def _apply_conv_bn(
        self, x: Tensor, name: str, conv_index: int = 0, stride: int = 1, activate: bool = True
    ) -> Tensor:
        """Apply a convolution, the batch norm that follows it, and optionally the activation."""
        weight = self.state[f"{name}.{conv_index}.weight"]
        x = F.conv2d(x, weight, None, stride, weight.shape[2] // 2, groups=x.shape[1] // weight.shape[1])
        mean, variance, gamma, beta = (
            self.state[f"{name}.{conv_index + 1}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
        )
        x = F.batch_norm(x, mean, variance, gamma, beta)
        return F.leaky_relu_(x, self.negative_slope) if activate else x

    def _forward_backbone(self, x: Tensor) -> list[Tensor]:
        if self.resnet is not None:
            return list(self.resnet(x).values())
        feature_maps = []
        for stage, strides in enumerate(MOBILENET_STRIDES, start=1):
            for block, stride in enumerate(strides):
                x = self._apply_conv_bn(x, name := f"body.stage{stage}.{block}", stride=stride)
                x = x if (stage, block) == (1, 0) else self._apply_conv_bn(x, name, conv_index=3)
            feature_maps.append(x)
        return feature_maps

    def _decode_level(self, x: Tensor, level: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return each anchor's score (N, A), box (N, A, 4) and landmarks (N, A, 5, 2), in pixels."""
        context = f"ssh{level + 1}"
        shared = self._apply_conv_bn(x, f"{context}.conv5X5_1")
        deeper = self._apply_conv_bn(shared, f"{context}.conv7X7_2")
        branches = (x, "conv3X3"), (shared, "conv5X5_2"), (deeper, "conv7x7_3")
        x = torch.cat(
            [self._apply_conv_bn(source, f"{context}.{name}", activate=False) for source, name in branches], dim=1
        ).relu()
        logits, box, points = (
            F.conv2d(x, self.state[f"{head}.weight"], self.state[f"{head}.bias"])
            .permute(0, 2, 3, 1)
            .unflatten(3, (2, -1))
            for head in (f"{kind}Head.{level}.conv1x1" for kind in ("Class", "Bbox", "Landmark"))
        )
        stride, anchor_sizes = PYRAMID_LEVELS[level]
        cells = torch.meshgrid(*(torch.arange(n, device=x.device) for n in (x.shape[3], x.shape[2])), indexing="xy")
        anchor = (torch.stack(cells, dim=2)[:, :, None] + 0.5) * stride
        anchor_size = x.new_tensor(anchor_sizes)[:, None]
        center = anchor + box[..., :2] * CENTER_VARIANCE * anchor_size
        half_size = anchor_size * (box[..., 2:] * SIZE_VARIANCE).exp() / 2
        landmarks = anchor[..., None, :] + points.unflatten(4, (5, 2)) * CENTER_VARIANCE * anchor_size[..., None]
        boxes = torch.cat([center - half_size, center + half_size], dim=4)
        return logits.softmax(dim=4)[..., 1].flatten(1), boxes.flatten(1, 3), landmarks.flatten(1, 3)

    @torch.inference_mode()
    def __call__(self, pixels: Tensor, min_face: float, prune: bool = False) -> Detections:
        """Detect faces in uint8 RGB images (N, H, W, 3). `min_face` and `prune` apply only to `Mtcnn`."""
        images = (pixels.to(self.device).flip(3) - torch.tensor(MEAN_BGR, device=self.device)).permute(0, 3, 1, 2)
        stages = self._forward_backbone(images)
        feature_maps = [self._apply_conv_bn(x, f"fpn.output{n}") for n, x in enumerate(stages, start=1)]
        for n in 1, 0:
            upsampled = F.interpolate(feature_maps[n + 1], feature_maps[n].shape[2:])
            feature_maps[n] = self._apply_conv_bn(feature_maps[n] + upsampled, f"fpn.merge{n + 1}")
        levels = [self._decode_level(x, level) for level, x in enumerate(feature_maps)]
        scores, boxes, landmarks = (torch.cat(parts, dim=1) for parts in zip(*levels, strict=True))
        candidates = (scores > SCORE_THRESHOLD).nonzero(as_tuple=True)
        kept = suppress_non_maxima(boxes[candidates], scores[candidates], candidates[0], NMS_THRESHOLD)
        columns = candidates[0], boxes[candidates], landmarks[candidates], scores[candidates]
        return Detections(*(column[kept].cpu() for column in columns))
