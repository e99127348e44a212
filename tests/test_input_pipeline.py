"""Worker processes, the pipeline from a face set to a network, and the validation of compiled code."""

import io
import multiprocessing
import os
import time
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from support import TINY_GENERATOR, TINY_RECOGNIZER
from synthfaces.alignment import cropping, detection
from synthfaces.alignment.locator import FaceLocator
from synthfaces.core import fusion, workers
from synthfaces.core.crops import decode_crops, iter_crops, map_crops
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import NO_FACE, FaceSet, write_faceset
from synthfaces.core.images import decode_image, encode_png, resize_image
from synthfaces.core.runtime import Runtime
from synthfaces.core.shards import Shard
from synthfaces.core.workers import map_in_workers
from synthfaces.io.builtin_data import read_orl_image
from synthfaces.io.models.embedder import Embedder, embed_faceset
from synthfaces.io.sources.files import SourceFile
from synthfaces.methods.generators.loading import NetworkGenerator
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape, StyleGanShape
from synthfaces.networks.stylegan import StyleGan2

ROW_COUNT = 3300


def encode_image(pixels, image_format="PNG", mode="RGB", **options):
    Image.fromarray(pixels).convert(mode).save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def faceset(tmp_path_factory):
    """Distinct crops of 24 px. Every 500th is a JPEG with an EXIF rotation, and every 700th is grey and larger."""
    rng, exif, rows = np.random.default_rng(0), Image.Exif(), []
    exif[0x0112] = 6
    for row in range(1, ROW_COUNT + 1):
        pixels = rng.integers(256, size=(24, 24, 3) if row % 700 else (300, 300, 3), dtype=np.uint8)
        options = {"image_format": "JPEG", "exif": exif} if row % 500 == 0 else {} if row % 700 else {"mode": "L"}
        rows.append({"image": encode_image(pixels, **options), "identity": "a", "name": str(row)})
    write_faceset(directory := tmp_path_factory.mktemp("faces"), rows, 24)
    return FaceSet(directory)


@pytest.fixture(scope="module")
def expected_crops(faceset):
    return np.stack([resize_image(decode_image(data), 32) for data in faceset.iter_encoded()])


def list_worker_ids(max_workers=2, task_count=12):
    return set(map_in_workers(lambda _: os.getpid(), range(task_count), max_workers))


def test_workers_keep_the_order_and_the_random_state():
    state = torch.get_rng_state()
    assert list(map_in_workers(lambda task: task * task, iter(range(50)), 3)) == [task * task for task in range(50)]
    assert torch.equal(torch.get_rng_state(), state)
    assert len(list_worker_ids() - {os.getpid()}) == 2


def test_small_job_and_single_thread_start_no_worker():
    assert list_worker_ids(task_count=5) == list_worker_ids(max_workers=1) == {os.getpid()}


def test_prefetched_arrays_do_not_overwrite_earlier_ones(monkeypatch):
    load_result = workers._TaskRunner.load_result

    def load_late(*arguments):
        time.sleep(0.02)
        return load_result(*arguments)

    monkeypatch.setattr(workers._TaskRunner, "load_result", load_late)
    results = list(map_in_workers(lambda task: (np.full(task + 1, task), np.full((2, 3), -task)), range(20), 2))
    assert [(set(first), set(second.flat)) for first, second in results] == [({i}, {-i}) for i in range(20)]
    assert all(array.flags.writeable for result in results for array in result)


def test_daemonic_process_starts_no_worker(monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    assert list_worker_ids() == {os.getpid()}


def test_worker_error_keeps_its_message_and_ends_the_workers():
    def run_task(task):
        if task == 7:
            raise StudyError("a.png is damaged")

    children = set(multiprocessing.active_children())
    with pytest.raises(StudyError, match=r"^a\.png is damaged$"):
        list(map_in_workers(run_task, range(20), 2))
    assert set(multiprocessing.active_children()) == children


@pytest.mark.parametrize("threads", [1, 2])
def test_pipeline_gives_the_pixels_of_single_decodes(faceset, expected_crops, runtime, threads):
    parallel = Runtime(runtime.devices, "fp32", False, threads)
    shards = [map_crops(lambda pixels: pixels, faceset, 32, parallel, "test", Shard(index, 2)) for index in range(2)]
    assert np.array_equal(np.concatenate(shards), expected_crops)
    assert np.array_equal(np.concatenate(list(faceset.crops(threads, 32))), expected_crops)


def test_resizing_is_deferred_only_for_one_small_size():
    small, other, large = (encode_image(np.zeros((side, side, 3), np.uint8)) for side in (24, 28, 300))
    sides = [decode_crops(batch, 32, True).shape[1] for batch in ([small, small], [small, other], [large, large])]
    assert sides == [24, 32, 32]


@pytest.mark.gpu
def test_gpu_pipeline_matches_cpu(faceset, expected_crops, runtime, tmp_path):
    cuda = Runtime.create("cuda", "fp32", threads=4, share=True)
    crops = torch.cat(list(iter_crops(faceset, range(ROW_COUNT), 32, cuda))).cpu().numpy()
    assert np.abs(crops.astype(int) - expected_crops).max() <= 2
    IResNet(IResNetShape(**TINY_RECOGNIZER)).save(tmp_path / "model")
    actual, expected = (embed_faceset(faceset, Embedder(tmp_path / "model", r)) for r in (cuda, runtime.activate()))
    assert (actual * expected).sum(axis=1).min() >= 0.9999


@pytest.fixture
def create_fusion(monkeypatch):
    """Return a factory of a ValidatedFusion of the identity, with a given compiled version, and its batch sizes."""

    def create(compiled, eager_sample_count=0):
        batch_sizes = []
        monkeypatch.setattr(fusion, "_compile_function", lambda _: lambda x: batch_sizes.append(len(x)) or compiled(x))
        return fusion.ValidatedFusion(fusion.fusable(lambda x: x), "test", eager_sample_count), batch_sizes

    return create


def test_validated_fusion_compiles_one_batch_size_after_the_eager_samples(create_fusion):
    function, batch_sizes = create_fusion(lambda x: 2 * x, eager_sample_count=10)
    results = [function(torch.ones(size, 3))[0, 0].item() for size in (8, 2, 2, 8, 8, 5, 8)]
    assert (results, batch_sizes) == ([1, 1, 1, 1, 2, 1, 2], [8, 8, 8])


@pytest.mark.parametrize(
    "compiled", [lambda x: x + 0.05 * torch.eye(4), lambda x: x * torch.nan, lambda x: x.view(7)],
    ids=["inexact", "not finite", "fails"],
)  # fmt: skip
def test_validated_fusion_rejects_faulty_compiled_code(create_fusion, caplog, compiled):
    function, batch_sizes = create_fusion(compiled)
    assert all(torch.equal(function(torch.ones(4, 4)), torch.ones(4, 4)) for _ in range(3))
    assert len(batch_sizes) == 1 and "without compilation" in caplog.text


@pytest.mark.slow
def test_compiled_iresnet_and_stylegan_match_eager_in_inference(runtime, caplog, tmp_path):
    caplog.set_level("INFO", "synthfaces")
    IResNet(IResNetShape(**TINY_RECOGNIZER)).save(tmp_path / "recognizer")
    embed = fusion.ValidatedFusion(Embedder(tmp_path / "recognizer", runtime).embed_on_device, "embedding")
    embed(torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8))
    StyleGan2(StyleGanShape(**TINY_GENERATOR), []).save(tmp_path / "generator")
    generator = NetworkGenerator(tmp_path / "generator", runtime)
    generator.run_synthesis = fusion.ValidatedFusion(generator.run_synthesis, "synthesis")
    z, noise = generator.sample_inputs(range(4))
    generator.synthesize(generator.map_latents(torch.empty(4, 0), z).detach(), noise)
    assert embed.is_valid and generator.run_synthesis.is_valid, caplog.text


@pytest.mark.parametrize("is_configured", [False, True])
def test_compiled_code_is_cached_outside_the_temporary_directory(monkeypatch, tmp_path, is_configured):
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    monkeypatch.setenv("SYNTHFACES_CACHE", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "own") if is_configured else default_cache_dir())
    fusion._compile_function(lambda x: x)
    assert cache_dir() == str(tmp_path / ("own" if is_configured else "compiled"))


def test_alignment_on_the_device_matches_alignment_in_threads(runtime, monkeypatch):
    """Batches of four: uniform ones, with a rotated and a blank image, with another size, and with a damaged file."""
    images = [decode_image(read_orl_image(subject, 1)).crop((0, 10, 92, 102)) for subject in range(1, 29)]
    images[5], images[6], images[9] = images[5].rotate(90), Image.new("RGB", (92, 92)), images[9].resize((120, 120))
    encoded = list(map(encode_png, images))
    encoded[13] = encoded[13][:2000]
    files = [SourceFile(str(index), None, partial(bytes, data)) for index, data in enumerate(encoded)]
    locator, retried_names = FaceLocator(Runtime(runtime.devices, "fp32", False, 2)), set()
    expected = list(cropping.align_images(files, False, 112, locator))

    def read_images(files, *arguments):
        retried_names.update(file.name for file in files)
        return detection.read_images(files, *arguments)

    monkeypatch.setattr(detection, "MAX_BATCH_IMAGES", 4)
    monkeypatch.setattr(cropping, "BATCHES_PER_RETRY", 3)
    monkeypatch.setattr(cropping, "read_images", read_images)
    monkeypatch.setattr(cropping, "should_align_on_device", lambda *_: True)
    actual = list(cropping.align_images(files, False, 112, locator))
    assert {"5", "6", "9", "13"} <= retried_names and len(retried_names) < 16
    assert [record.rejection_reason for record in expected if record.rejection_reason] == [NO_FACE, "does not decode"]
    for first, second in zip(actual, expected, strict=True):
        assert (first.file, first.rejection_reason) == (second.file, second.rejection_reason)
        assert first.image_size == second.image_size
        if second.encoded_crop:
            crops = np.stack([decode_image(record.encoded_crop) for record in (first, second)])
            assert np.ptp(crops, axis=0).mean() < 0.01
