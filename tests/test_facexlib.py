"""Our RetinaFace, Hopenet and ArcFace against the facexlib package. Run them with `make test-facexlib`.

The weights are seeded, random, and saved from facexlib's own classes, so nothing is downloaded. facexlib is imported
inside the tests, because the main environment, which lacks it, collects this module too.
"""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import normalize, to_tensor

from synthfaces.alignment.detectors import RetinaFace
from synthfaces.alignment.locator import Face
from synthfaces.evaluation.estimators import Hopenet
from synthfaces.io.models.embedder import Embedder

pytestmark = [pytest.mark.facexlib, pytest.mark.filterwarnings("ignore::UserWarning:torchvision")]


def create_images(count, width, height):
    """Return smooth RGB images with independent channels, so that a wrong channel order changes the output."""
    noise = np.random.default_rng(0).integers(256, size=(count, 12, 12, 3), dtype=np.uint8)
    return [Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC) for pixels in noise]


@torch.no_grad()
def calibrate_network(network, inputs):
    """Randomise the batch norms and PReLUs, and fit the running statistics to `inputs`.

    With the default initialisation, the output hardly depends on the input and all batch norms are interchangeable.
    """
    network.eval()
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1.5)
            module.bias.normal_(0.3, 0.2)
            module.momentum = 1.0
            module.train()
        elif isinstance(module, nn.PReLU):
            module.weight.uniform_(0.1, 0.4)
    network(inputs)
    network.eval()


# The published ResNet-50 checkpoint has the key prefix of DataParallel.
@pytest.mark.parametrize(("backbone", "key_prefix"), [("resnet50", "module."), ("mobile0.25", "")])
def test_retinaface_matches_facexlib(runtime, tmp_path, backbone, key_prefix):
    from facexlib.detection.retinaface import RetinaFace as FacexlibRetinaFace

    # Neither side is a multiple of the largest stride, 32.
    images = create_images(2, 172, 140)
    pixels = torch.from_numpy(np.array(images))
    reference = FacexlibRetinaFace(backbone, device="cpu")
    calibrate_network(reference, pixels.flip(3).permute(0, 3, 1, 2) - reference.mean_tensor)
    with torch.no_grad():
        for head in reference.ClassHead:
            # Spread the scores, so that anchors of every pyramid level exceed the threshold of 0.8.
            head.conv1x1.weight.sub_(head.conv1x1.weight.mean(dim=1, keepdim=True)).mul_(3)
        expected = [reference.detect_faces(image) for image in images]
        unsuppressed = reference.detect_faces(images[0], nms_threshold=1.0)
    torch.save({key_prefix + key: value for key, value in reference.state_dict().items()}, tmp_path / "weights.pth")

    faces = RetinaFace(tmp_path / "weights.pth", runtime)(pixels, min_face=20)

    assert 10 < len(expected[0]) < len(unsuppressed)
    widths = np.concatenate([detections[:, 2] - detections[:, 0] for detections in expected])
    assert np.histogram(widths, [0, 45, 181, np.inf])[0].all(), "every pyramid level must contribute a detection"
    for index, detections in enumerate(expected):
        row_mask = faces.image_index == index
        np.testing.assert_allclose(faces.box[row_mask], detections[:, :4], atol=0.02)
        np.testing.assert_allclose(faces.score[row_mask], detections[:, 4], atol=2e-4)
        np.testing.assert_allclose(faces.landmarks[row_mask].flatten(1), detections[:, 5:], atol=0.02)


def test_hopenet_matches_facexlib(runtime, tmp_path):
    from facexlib.headpose.hopenet_arch import HopeNet

    # With the margin of 10 pixels, the box is 224 pixels wide, so neither side resamples it.
    images, box = create_images(3, 280, 260), np.array([40.0, 25.0, 244.0, 229.0])
    crops = torch.stack([to_tensor(image.crop((30, 15, 254, 239))) for image in images])
    inputs = normalize(crops, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    reference = HopeNet("resnet", [3, 4, 6, 3], 66)
    calibrate_network(reference, inputs)
    with torch.no_grad():
        expected = torch.stack(reference(inputs), dim=1).numpy()
    torch.save({"params": reference.state_dict()}, tmp_path / "weights.pth")

    angles = Hopenet(tmp_path / "weights.pth", runtime)([(image, Face(np.zeros((5, 2)), box, 1)) for image in images])

    assert np.ptp(expected, axis=0).min() > 0.1, "every angle must depend on the image"
    np.testing.assert_allclose(angles, expected, atol=1e-3)


def test_arcface_matches_facexlib(runtime, tmp_path):
    from facexlib.recognition.arcface_arch import Backbone

    pixels = np.array(create_images(4, 112, 112))
    # The published weights were trained on BGR in [-1, 1].
    inputs = torch.from_numpy(pixels).flip(3).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    reference = Backbone(num_layers=50, drop_ratio=0.6, mode="ir_se")
    calibrate_network(reference, inputs)
    with torch.no_grad():
        expected = reference(inputs).numpy()
    torch.save(reference.state_dict(), tmp_path / "weights.pth")

    embeddings = Embedder(tmp_path / "weights.pth", runtime)(pixels)

    assert np.triu(expected @ expected.T, 1).max() < 0.5, "the embeddings must depend on the image"
    np.testing.assert_allclose(embeddings, expected, atol=1e-4)
