"""Measures each stage's time and peak memory at one size and at ten times that size, or once at CASIA-WebFace's.

    python benchmarks/scale.py [--casia] [STAGE ...]

Each measurement runs in a new process on one thread, and excludes start-up. The networks are small, so that their cost
does not hide the cost that grows with the data.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

from fixtures import CASIA_IDENTITIES, encode_jpeg, load_orl_image
from synthfaces.alignment.importing import import_dataset
from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.settings import ImportSettings
from synthfaces.alignment.warp import warp_face
from synthfaces.core.chunks import gather_facesets
from synthfaces.core.faceset import FaceSet, write_faceset
from synthfaces.core.runtime import Runtime
from synthfaces.evaluation.embeddings import group_rows_by_label, l2_normalize
from synthfaces.evaluation.filtering import apply_filter
from synthfaces.evaluation.measures import MEASURES, measure_faceset
from synthfaces.evaluation.separability import measure_identity_link, measure_separability
from synthfaces.evaluation.settings import FilterLimits
from synthfaces.io.models.embedder import Embedder, embed_faceset
from synthfaces.io.models.preprocessing import Preprocessing
from synthfaces.io.sources.packs import write_recordio
from synthfaces.methods.generators.stylegan import TrainedGenerator
from synthfaces.methods.generators.stylegan.training import InitialWeights, train_generator
from synthfaces.methods.quality.scoring import SerFiqScorer, score_crops
from synthfaces.methods.recognizers.iresnet import TrainedRecognizer
from synthfaces.methods.recognizers.iresnet.training import train_recognizer
from synthfaces.methods.samplers.direct import BaseImages, PerClass
from synthfaces.methods.samplers.interfacegan import InterFaceGan
from synthfaces.methods.samplers.interfacegan.edits import sample_interfacegan
from synthfaces.methods.samplers.new_identities import NewIdentities
from synthfaces.methods.samplers.new_identities.candidates import CandidateEvaluator
from synthfaces.methods.samplers.new_identities.selection import IdentitySelector, sample_new_identities
from synthfaces.methods.samplers.pca_fr import PcaFr
from synthfaces.methods.samplers.pca_fr.walks import sample_pca_fr
from synthfaces.methods.samplers.rendering import Renderer
from synthfaces.methods.samplers.settings import SampledDataset
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape, StyleGanShape
from synthfaces.networks.stylegan import StyleGan2
from synthfaces.privacy.calibration import Calibration, fit_calibration
from synthfaces.privacy.matching import AuditedFaces, SourceIndex, find_matches
from synthfaces.privacy.null_model import fit_null_model
from synthfaces.privacy.release import write_release
from synthfaces.privacy.settings import ReleaseSettings
from synthfaces.study.settings import EvaluationSettings
from synthfaces.training.batches import TrainingData
from synthfaces.training.loop import TrainingDirectories
from synthfaces.training.monitor import LiveView

CASIA_ROWS = 500_000
RECOGNIZER_SHAPE = IResNetShape(depth=18, width=4, input_size=32, embedding_size=32)
GENERATOR_SHAPE = StyleGanShape(
    resolution=32, latent_size=8, style_size=32, channel_base=256, channel_max=16, mapping_layers=2
)
# The smaller of each stage's two sizes.
ROW_COUNTS = {
    "align": 150, "import_pack": 3000, "gather": 5000, "training_loader": 3000, "train_recognizer": 1000,
    "train_generator": 200, "per_class": 600, "new_identities": 600, "pca_fr": 300, "interfacegan": 300,
    "measure": 150, "filter": 5000, "embed": 1000, "serfiq": 500, "separability": 5000, "link": 5000,
    "release": 500, "leakage_search": 5000, "many_identities": 30_000, "cached_loader": 3000,
}  # fmt: skip
CASIA_STAGES = ["import_pack", "training_loader", "separability", "link"]
# `ru_maxrss` is in bytes on macOS, and in KiB on Linux.
MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024

TimedFunction = Callable[[], object]


class ScaleBenchmark:
    """Has a method `prepare_STAGE` for each stage, which creates `row_count` inputs and returns the call to time."""

    def __init__(self, directory: Path, row_count: int) -> None:
        self.directory, self.row_count = directory, row_count
        self.runtime, self.rng = Runtime.create("cpu", "fp32"), np.random.default_rng(0)
        self.output_path, self.rejections_path = self.outputs = directory / "output", directory / "rejected.csv"
        self.training_directories = TrainingDirectories(
            LiveView(directory / "live", lambda *_: None), directory / "checkpoints"
        )
        # The identities have uneven sizes, as in CASIA-WebFace.
        identity_count = max(4, row_count * CASIA_IDENTITIES // CASIA_ROWS)
        weights = self.rng.lognormal(0, 0.8, identity_count)
        random_labels = self.rng.choice(identity_count, row_count - identity_count, p=weights / weights.sum())
        self.labels = np.sort(np.append(np.arange(identity_count), random_labels))

    @cached_property
    def _locator(self) -> FaceLocator:
        return FaceLocator(self.runtime)

    @cached_property
    def _encoded_crops(self) -> list[bytes]:
        images = [load_orl_image(1, number) for number in range(1, 11)]
        return [
            encode_jpeg(warp_face(image, face.landmarks, 112) if face else image.resize((112, 112)))
            for image, face in zip(images, self._locator(images), strict=True)
        ]

    def _get_image(self, row: int) -> bytes:
        # Trailing bytes make each JPEG unique, so that compression cannot deduplicate them.
        return self._encoded_crops[row % 10] + str(row).encode()

    @cached_property
    def _faceset(self) -> FaceSet:
        rows = (
            {"image": self._get_image(row), "identity": f"{label:06d}", "name": str(row)}
            for row, label in enumerate(self.labels)
        )
        write_faceset(self.directory / "set", rows, 112)
        return FaceSet(self.directory / "set")

    @cached_property
    def _recognizer_path(self) -> Path:
        IResNet(RECOGNIZER_SHAPE).save(self.directory / "recognizer")
        return self.directory / "recognizer"

    def _create_embeddings(self, size: int = 512) -> np.ndarray:
        embeddings = np.empty((self.row_count, size), np.float32)
        for rows in group_rows_by_label(self.labels):
            centroid, noise = self.rng.standard_normal(size), self.rng.standard_normal((len(rows), size))
            embeddings[rows] = l2_normalize(centroid + 1.5 * noise)
        return embeddings

    def _create_renderer(self, settings: SampledDataset, class_count: int = 50) -> Renderer:
        StyleGan2(GENERATOR_SHAPE, [str(label) for label in range(class_count)]).save(self.directory / "generator")
        return Renderer.from_weights(self.directory / "generator", settings, 0, self._locator)

    def _sample_base_images(self) -> tuple[Renderer, FaceSet]:
        settings = BaseImages(generator="g", method="base", count=self.row_count, realign=False, size=32)
        settings.sample(renderer := self._create_renderer(settings), self.directory / "base", self.rejections_path)
        return renderer, FaceSet(self.directory / "base")

    def prepare_import_pack(self, aligned: bool = True) -> TimedFunction:
        identities = [map(self._get_image, rows) for rows in group_rows_by_label(self.labels)]
        write_recordio(self.directory / "pack", identities, 112)
        # All labels show the same identity, which the label check would reject.
        settings = ImportSettings(path=".", aligned=aligned, check_labels=False)
        return partial(import_dataset, self.directory / "pack", settings, self._locator, *self.outputs)

    def prepare_align(self) -> TimedFunction:
        return self.prepare_import_pack(aligned=False)

    def prepare_gather(self) -> TimedFunction:
        self.rejections_path.write_text("name,reason\n")
        shards = [self._faceset.directory]
        return partial(gather_facesets, shards, [{"reasons": {}}], [self.rejections_path], *self.outputs)

    def prepare_training_loader(self) -> TimedFunction:
        faceset = self._faceset

        def load_epoch() -> None:
            data = TrainingData([faceset], 112, 1, cache=self.directory / "decoded")
            for _ in data.iterate_batches(0, range(len(data) // 512), 512, self.runtime.device):
                pass

        return load_epoch

    def prepare_cached_loader(self) -> TimedFunction:
        """Fill the cache of decoded images first, as an earlier attempt or training would."""
        (load_epoch := self.prepare_training_loader())()
        return load_epoch

    def prepare_train_recognizer(self) -> TimedFunction:
        settings = TrainedRecognizer(train_on=["x"], epochs=1, batch_size=50, **RECOGNIZER_SHAPE.model_dump())
        arguments = 0, self.runtime, self.training_directories, self.output_path
        return partial(train_recognizer, [self._faceset], settings, *arguments)

    def prepare_train_generator(self) -> TimedFunction:
        settings = TrainedGenerator(train_on="x", epochs=1, batch_size=20, **GENERATOR_SHAPE.model_dump())
        arguments = 0, self.runtime, self.training_directories, self.output_path
        return partial(train_generator, self._faceset, settings, InitialWeights(id3=self._recognizer_path), *arguments)

    def prepare_per_class(self) -> TimedFunction:
        settings = PerClass(generator="g", realign=False, size=32)
        return partial(settings.sample, self._create_renderer(settings, self.row_count // 50), *self.outputs)

    def prepare_new_identities(self, images_per_identity: int = 10) -> TimedFunction:
        """Use limits that every candidate meets, and a gallery of a fixed size."""
        settings = NewIdentities(
            generator="g",
            method="new_identities",
            identities=self.row_count // images_per_identity,
            images_per_identity=images_per_identity,
            realign=False,
            size=32,
        )
        high_scores, low_scores = np.full(1, 2.0), np.full(1, -2.0)
        calibration = Calibration(high_scores, high_scores, high_scores, low_scores, 0, 0, 0)
        gallery = l2_normalize(self.rng.standard_normal((1000, 32), np.float32))
        guide = Embedder(self._recognizer_path, self.runtime)
        evaluator = CandidateEvaluator(self._create_renderer(settings), guide, gallery, calibration, settings)
        return partial(sample_new_identities, evaluator, IdentitySelector(settings, calibration), 99, *self.outputs)

    def prepare_many_identities(self) -> TimedFunction:
        """Sample 100,000 identities at the larger size."""
        return self.prepare_new_identities(images_per_identity=3)

    def prepare_pca_fr(self) -> TimedFunction:
        (renderer, base), guide = self._sample_base_images(), Embedder(self._recognizer_path, self.runtime)
        settings = PcaFr(base="b", method="pca_fr", guide="g", threshold=-0.9, max_false_matches=1, max_steps=2)
        empty_reference = np.zeros((0, 32), np.float32), np.zeros(0, np.int64)
        return partial(sample_pca_fr, renderer, guide, base, base, empty_reference, settings, *self.outputs)

    def prepare_interfacegan(self) -> TimedFunction:
        renderer, base = self._sample_base_images()
        settings = InterFaceGan(base="b", method="interfacegan", attribute="yaw")
        measures, direction_path = pd.DataFrame({"yaw": base.read_latents("w")[:, 0]}), self.directory / "direction.npz"
        return partial(sample_interfacegan, renderer, base, base, measures, settings, direction_path, *self.outputs)

    def prepare_measure(self) -> TimedFunction:
        return partial(measure_faceset, self._faceset, None, self._locator)

    def prepare_filter(self) -> TimedFunction:
        values = pd.DataFrame(self.rng.random((self.row_count, len(MEASURES))), columns=MEASURES)
        measures, limits = self._faceset.table.join(values), FilterLimits(eye_distance=None)
        summary, verdicts_path = {"rejected": 0, "reasons": {}}, self.directory / "verdicts.csv"
        return partial(apply_filter, self._faceset, summary, measures, limits, False, verdicts_path, *self.outputs)

    def prepare_embed(self) -> TimedFunction:
        return partial(embed_faceset, self._faceset, Embedder(self._recognizer_path, self.runtime))

    def prepare_serfiq(self) -> TimedFunction:
        scorer = SerFiqScorer(self._recognizer_path, Preprocessing(), 100, 0, self.runtime)
        return partial(score_crops, self._faceset, scorer)

    def prepare_separability(self) -> TimedFunction:
        embeddings = self._create_embeddings()
        return partial(measure_separability, embeddings, self.labels, EvaluationSettings(), 0, self.output_path)

    def prepare_link(self) -> TimedFunction:
        faceset = self._faceset
        return partial(measure_identity_link, faceset, self._create_embeddings(), faceset, self._create_embeddings())

    def prepare_leakage_search(self) -> TimedFunction:
        real, synthetic = self._create_embeddings(), self._create_embeddings()

        def search_source() -> None:
            statistics = fit_calibration(real, self.labels), fit_null_model(real, self.labels)
            index = SourceIndex(real, np.ones(self.row_count, bool), *statistics)
            find_matches(AuditedFaces.from_rows(synthetic, self.labels), index, 99).table.to_parquet(self.output_path)

        return search_source

    def prepare_release(self) -> TimedFunction:
        settings = ReleaseSettings(formats=["recordio", "verification", "parquet"])
        return partial(write_release, self._faceset, np.ones(self.row_count, bool), settings, 0, 1, self.output_path)


def measure_stage(stage: str, row_count: int) -> tuple[float, float]:
    """Return the seconds that `stage` takes for `row_count` rows, and this process's peak memory in GB."""
    with tempfile.TemporaryDirectory() as directory:
        run_stage = getattr(ScaleBenchmark(Path(directory), row_count), f"prepare_{stage}")()
        start_time = time.perf_counter()
        run_stage()
        seconds = time.perf_counter() - start_time
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_BYTES / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--casia", action="store_true", help="500,000 rows of 10,572 identities; needs 25 GB of disk")
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(ROW_COUNTS)}")
    args = parser.parse_args()
    print("stage,rows,seconds,peak_gb")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for stage in args.stages or (CASIA_STAGES if args.casia else ROW_COUNTS):
            for row_count in [CASIA_ROWS] if args.casia else [ROW_COUNTS[stage], 10 * ROW_COUNTS[stage]]:
                seconds, peak_gb = pool.submit(measure_stage, stage, row_count).result()
                print(f"{stage},{row_count},{seconds:.2f},{peak_gb:.2f}", flush=True)


if __name__ == "__main__":
    main()
