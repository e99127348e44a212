"""The throughputs that `benchmarks/gpu_check.py` measured on a GPU, and the jobs to which each applies."""

from collections.abc import Mapping
from typing import Any, TypeGuard

from synthfaces.methods.generators.stylegan import TrainedGenerator
from synthfaces.methods.recognizers.iresnet import TrainedRecognizer
from synthfaces.networks.shapes import STAGE_BLOCK_COUNTS, IResNetShape, StyleGanShape
from synthfaces.study.jobs import JobSpec
from synthfaces.study.settings import Study

MEASURED_HARDWARE = "one NVIDIA H200 with 16 CPU cores"
# Images per second unless noted, with the default shapes: a StyleGAN at 128 px, and an IResNet-50 at 112 px.
MEASURED_RATES = {
    "stylegan_compiled": 575,
    "stylegan_graph": 290,
    "stylegan_eager": 184,
    "iresnet_compiled": 6334,
    "iresnet_graph": 4216,
    "iresnet_eager": 3218,
    # The slowest recognizer, IResNet-100.
    "embedding": 2046,
    "serfiq": 2071,
    "synthesis": 1256,
    "alignment": 576,
    # Walks per second. A job has at most one walk per image.
    "pca_fr": 157,
    # Pairs of a query and a gallery image per second.
    "search": 61_342 * 400_000,
}
COMPILE_SECONDS = 120

# As in training/loop.py, which imports torch.
MIN_IMAGES_TO_COMPILE = 1_000_000


def _count_operations(shape: IResNetShape | StyleGanShape) -> int:
    """Return a number that is proportional to the operations in the convolutions of one forward pass."""
    if isinstance(shape, IResNetShape):
        # All residual blocks have about the same number of operations.
        return sum(STAGE_BLOCK_COUNTS[shape.depth]) * (shape.width * shape.input_size) ** 2
    resolutions = (2**exponent for exponent in range(2, shape.resolution.bit_length()))
    return sum((resolution * shape.get_channel_count(resolution)) ** 2 for resolution in resolutions)


def _get_slowdown(shape: IResNetShape | StyleGanShape) -> float:
    """Return the cost relative to the measured network. It is at least 1, since overheads limit a smaller one."""
    measured_shape = IResNetShape() if isinstance(shape, IResNetShape) else StyleGanShape()
    return max(1, _count_operations(shape) / _count_operations(measured_shape))


def _has_known_shape(generator: Any) -> TypeGuard[TrainedGenerator]:
    return isinstance(generator, TrainedGenerator) and not generator.start_from


def _estimate_training_seconds(method: Any, images_per_gpu: float) -> float | None:
    if not (isinstance(method, TrainedRecognizer) or _has_known_shape(method)):
        return None
    mode = "eager" if method.gpus > 1 else "compiled" if images_per_gpu >= MIN_IMAGES_TO_COMPILE else "graph"
    network = "iresnet" if isinstance(method, TrainedRecognizer) else "stylegan"
    seconds = images_per_gpu * _get_slowdown(method) / MEASURED_RATES[f"{network}_{mode}"]
    return seconds + (COMPILE_SECONDS if mode == "compiled" else 0)


def _estimate_sampling_seconds(spec: JobSpec, image_count: float) -> float | None:
    if not _has_known_shape(generator := spec.methods.get("generator")):
        return None
    if spec.method.method in ("per_class", "random_identities", "base"):
        return image_count * _get_slowdown(generator) / MEASURED_RATES["synthesis"]
    if spec.method.method == "pca_fr":
        return image_count * _get_slowdown(generator) / MEASURED_RATES["pca_fr"]
    return None


def _is_builtin_recognizer(recognizer: Any) -> bool:
    return recognizer.method in ("iresnet", "pretrained") and not getattr(recognizer, "weights", "").endswith(".onnx")


def estimate_measured_seconds(
    study: Study, rule: str, wildcards: Mapping[str, str], spec: JobSpec | None, image_count: float, gallery_size: float
) -> float | None:
    """Return a job's time on `MEASURED_HARDWARE` without its start-up, or None if no rate applies to it.

    Args:
        spec: None for a job that runs no method.
        image_count: The images that the job processes; for a training, those that each GPU sees.
        gallery_size: The real images among which the job's dataset is searched.
    """
    method_name = spec.method.method if spec else None
    if rule == "train" and spec:
        return _estimate_training_seconds(spec.method, image_count)
    if rule in ("embed", "verify") and _is_builtin_recognizer(
        study.recognizers[wildcards.get("judge") or wildcards["name"]]
    ):
        # A benchmark's images are also embedded mirrored.
        return image_count * (2 if rule == "verify" else 1) / MEASURED_RATES["embedding"]
    if rule == "search":
        return image_count * gallery_size / MEASURED_RATES["search"]
    if rule == "score_quality" and method_name == "serfiq":
        return image_count / MEASURED_RATES["serfiq"]
    if study.detector.weights != "mtcnn":
        return None
    if rule == "import_benchmark" or (rule, method_name) == ("make_dataset", "imported"):
        return image_count / MEASURED_RATES["alignment"]
    return _estimate_sampling_seconds(spec, image_count) if rule == "make_dataset" and spec else None
