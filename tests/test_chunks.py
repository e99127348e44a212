"""A killed sampler loses at most one chunk, and writes the same images after it resumes."""

import os
import signal

import numpy as np
import pytest

from support import TINY_RECOGNIZER
from synthfaces.alignment.locator import FaceLocator
from synthfaces.core import chunks
from synthfaces.core.chunks import ChunkStore
from synthfaces.core.faceset import FaceSet
from synthfaces.core.hashing import hash_file_stats
from synthfaces.core.runtime import Runtime
from synthfaces.core.shards import SINGLE_SHARD
from synthfaces.core.tables import read_summary, write_summary
from synthfaces.evaluation.embeddings import l2_normalize
from synthfaces.io.models.embedder import Embedder
from synthfaces.methods.samplers.direct import BaseImages, PerClass
from synthfaces.methods.samplers.new_identities import NewIdentities
from synthfaces.methods.samplers.new_identities.candidates import CandidateEvaluator
from synthfaces.methods.samplers.new_identities.selection import IdentitySelector, sample_new_identities
from synthfaces.methods.samplers.pca_fr import PcaFr
from synthfaces.methods.samplers.pca_fr.walks import sample_pca_fr
from synthfaces.methods.samplers.rendering import Renderer
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape
from synthfaces.privacy.calibration import Calibration
from test_resume import PROCESSES
from test_shards import assert_same_sets

CHUNK_SIZE = 96
COMMON_SETTINGS = {"generator": "g", "realign": False, "size": 32}
SAMPLER_SETTINGS = {
    "per_class": PerClass(**COMMON_SETTINGS, images_per_identity=48),
    "new_identities": NewIdentities(**COMMON_SETTINGS, identities=140, images_per_identity=3, separation=0.9999),
    "pca_fr": BaseImages(**COMMON_SETTINGS, count=40),
}


class CrashingRenderer(Renderer):
    """Counts the images that it renders, and kills the process after `crash_after` of them."""

    image_count, crash_after = 0, None

    def render(self, w, noise):
        self.image_count += len(w)
        if self.crash_after and self.image_count > self.crash_after:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().render(w, noise)


def run_sampler(method, generator, work_directory, name, chunk_size=CHUNK_SIZE, crash_after=None, key="key"):
    """Run the sampler `method`, and return the number of images that it rendered."""
    runtime, settings = Runtime.create("cpu", "fp32"), SAMPLER_SETTINGS[method]
    renderer, guide = (
        CrashingRenderer.from_weights(generator, settings, 0, FaceLocator(runtime)),
        Embedder(work_directory / "guide", runtime),
    )
    output_paths = work_directory / name, work_directory / f"{name}.csv"
    if method == "pca_fr":
        settings.sample(renderer, work_directory / "base", work_directory / "base.csv")
    renderer.image_count, renderer.crash_after, chunk_store = (
        0,
        crash_after,
        ChunkStore(work_directory / f"{name}.chunks", key),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_IMAGES", chunk_size)
        if method == "per_class":
            summary = settings.sample(renderer, *output_paths, SINGLE_SHARD, chunk_store)
        elif method == "pca_fr":
            walk_settings = PcaFr(base="b", guide="g", threshold=-0.9, max_false_matches=1, max_steps=6, keep="all")
            base, no_embeddings = FaceSet(work_directory / "base"), (np.zeros((0, 32), np.float32), np.zeros(0, int))
            summary = sample_pca_fr(
                renderer, guide, base, base, no_embeddings, walk_settings, *output_paths, SINGLE_SHARD, chunk_store
            )
        else:
            high, low = np.full(1, 2.0), np.full(1, -2.0)
            calibration, real_embeddings = (
                Calibration(high, high, high, low, 0, 0, 0),
                l2_normalize(np.ones((1, 32), np.float32)),
            )
            search = (
                CandidateEvaluator(renderer, guide, real_embeddings, calibration, settings),
                IdentitySelector(settings, calibration),
            )
            summary = sample_new_identities(*search, 99, *output_paths, chunks=chunk_store)
    write_summary(work_directory / f"{name}.json", summary)
    return renderer.image_count


def run_until_killed(*args, **kwargs):
    process = PROCESSES.Process(target=run_sampler, args=args, kwargs=kwargs)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.fixture
def work_directory(tmp_path):
    IResNet(IResNetShape(**TINY_RECOGNIZER)).save(tmp_path / "guide")
    return tmp_path


@pytest.mark.parametrize("method", SAMPLER_SETTINGS)
def test_resume_after_sigkill_repeats_at_most_one_chunk(method, small_generator, work_directory):
    image_count = run_sampler(method, small_generator, work_directory, "uninterrupted")
    run_until_killed(
        method, small_generator, work_directory, "interrupted", crash_after=(crash_after := int(0.7 * image_count))
    )
    assert (
        image_count - crash_after
        <= run_sampler(method, small_generator, work_directory, "interrupted")
        <= image_count - crash_after + CHUNK_SIZE
        < image_count
    )

    assert list(FaceSet(work_directory / "interrupted").iter_encoded()) == list(
        FaceSet(work_directory / "uninterrupted").iter_encoded()
    )
    assert read_summary(work_directory / "interrupted.json") == read_summary(work_directory / "uninterrupted.json")
    assert not (work_directory / "interrupted.chunks").exists()

    run_sampler(method, small_generator, work_directory, "single_chunk", chunk_size=10**6)
    assert_same_sets(work_directory / "single_chunk", work_directory / "interrupted")
    assert read_summary(work_directory / "single_chunk.json") == read_summary(work_directory / "interrupted.json")


def test_chunks_with_different_key_are_not_reused(small_generator, work_directory):
    run_until_killed("per_class", small_generator, work_directory, "set", crash_after=300)
    assert run_sampler("per_class", small_generator, work_directory, "set", key="another") == 480


def test_file_stats_hash_tracks_nested_files_but_not_snakemake_timestamp(tmp_path):
    (file := tmp_path / "set/part-00000.parquet").parent.mkdir()
    file.write_bytes(b"old")
    before = hash_file_stats([file.parent])
    (file.parent / ".snakemake_timestamp").touch()
    assert hash_file_stats([file.parent]) == before
    os.utime(file, (0, 0))
    assert hash_file_stats([file.parent]) != before
