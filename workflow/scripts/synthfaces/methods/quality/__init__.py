"""Face image quality algorithms: SER-FIQ, FaceQnet v1, a trained regressor, ONNX models and supplied scores."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from synthfaces.core.settings import ImageSize
from synthfaces.evaluation.settings import ScoringSettings
from synthfaces.methods import (
    GUIDED_BY,
    LEARNS_FROM,
    Job,
    Name,
    QualityAlgorithm,
    Ref,
    Resources,
    Summary,
    ValidationContext,
    Weights,
    register,
)
from synthfaces.methods.base import SuppliedMethod

if TYPE_CHECKING:
    import numpy as np

    from synthfaces.io.supplied import SampleIndex


class ExternalQualityAlgorithm(QualityAlgorithm):
    """Base class of the algorithms whose scores have an unknown range and direction."""

    random = False

    lower_is_better: bool = False
    """Negate the scores, for a measure of degradation such as blur."""

    def orient_scores(self, scores: "np.ndarray") -> "np.ndarray":
        """Return `scores` with the sign under which higher is better."""
        return -scores if self.lower_is_better else scores

    def scale_scores(self, raw: "np.ndarray", of_reference: "np.ndarray") -> "np.ndarray":
        """Map `raw` to [0, 1].

        Scores in [0, 1] are unchanged. Integers in [0, 100], the scale of ISO/IEC 29794-1, are divided by 100.
        Any other range is min-max normalised.
        """
        import numpy as np

        finite = raw[np.isfinite(raw)]
        low, high = (finite.min(), finite.max()) if len(finite) else (0, 1)
        if low >= 0 and high <= 1:
            low, high = 0, 1
        elif low >= 0 and high <= 100 and (finite == finite.round()).all():
            low, high = 0, 100
        return ((raw - low) / (high - low or 1)).clip(0, 1)


@register("serfiq")
class SerFiq(QualityAlgorithm):
    """SER-FIQ: the robustness of an image's embedding under dropout."""

    recognizer: Annotated[Name, Ref("recognizers", GUIDED_BY)]
    """An IResNet recognizer that was trained with dropout."""
    passes: int = Field(100, ge=2)
    """Number of dropout masks per image."""

    def find_problems(self, context: ValidationContext) -> Iterator[tuple[str, str]]:
        if not context.is_iresnet("recognizer") or getattr(context.referenced["recognizer"], "dropout", 0) == 0:
            yield "", f"SER-FIQ needs dropout: recognizer must be an IResNet with dropout > 0; got '{self.recognizer}'"

    def score(self, job: Job) -> "np.ndarray":
        from synthfaces.methods.quality.scoring import SerFiqScorer, score_crops

        scorer = SerFiqScorer(*job.get_iresnet_weights("recognizer"), self.passes, job.seed, job.runtime)
        return score_crops(job.faces("faceset"), scorer)

    def scale_scores(self, raw: "np.ndarray", of_reference: "np.ndarray") -> "np.ndarray":
        """Apply a sigmoid that maps the 5th and 95th percentiles of `of_reference` to about 0.1 and 0.9.

        The published sigmoid is not used, since its constants fit only one checkpoint.
        """
        import numpy as np
        from scipy.special import expit, logit

        low, median, high = np.percentile(of_reference, [5, 50, 95]) if len(of_reference) else (0, 0.5, 1)
        return expit(2 * logit(0.9) / max(high - low, 1e-9) * (raw - median))


@register("faceqnet")
class FaceQnet(QualityAlgorithm, Weights):
    """FaceQnet v1, loaded from its Keras file."""

    scoring = Resources(images_per_minute=300)
    needs_originals = True
    random = False

    weights: str = "faceqnet-v1"
    """The Keras file, specified like the weights of any other model."""

    def score(self, job: Job) -> "np.ndarray":
        from synthfaces.methods.quality.scoring import FaceQnetV1, compute_faceqnet_scores

        model = FaceQnetV1(job.input("weights"), job.runtime)
        return compute_faceqnet_scores(job.faces("faceset"), job.open_source(), job.create_locator(), model)


@register("onnx")
class OnnxQuality(ExternalQualityAlgorithm, Weights):
    """An ONNX quality model that takes aligned crops."""

    colour: Literal["rgb", "bgr"] = "rgb"
    """Channel order of the model's input."""
    pixels: Literal["auto", "-1..1", "0..1", "0..255"] = "auto"
    """Value range of the model's input. `auto` is 0..255 if the model scales its input, and otherwise -1..1."""
    output: str | None = None
    """Name of the output that holds the quality score, if the model has several outputs."""

    def score(self, job: Job) -> "np.ndarray":
        from synthfaces.methods.quality.scoring import compute_onnx_scores

        return self.orient_scores(compute_onnx_scores(job.faces("faceset"), job.input("weights"), self, job.runtime))


@register("scores")
class QualityScores(SuppliedMethod, ExternalQualityAlgorithm):
    """A table of image names and quality scores, such as OFIQ's CSV."""

    column: str | None = None
    """Name of the score column, or of an OFIQ component. By default the only such column, or the unified score."""

    def read(
        self, path: Path, sample_index: "SampleIndex", scoring: ScoringSettings, seed: int, output_directory: Path
    ) -> None:
        """Write `DATASET.npy` with a score per face set row: -inf if the algorithm failed, NaN if it is missing."""
        import numpy as np

        from synthfaces.io.supplied import ResultTable

        table = ResultTable(path, names_per_row=1)
        scores = self.orient_scores(table.parse_scores(self.column))
        failed = np.isnan(scores)
        scores[failed] = -np.inf
        for dataset, entries in sample_index.match_entries(table.names[0], failed).items():
            images = sample_index.images[dataset]
            row_scores = np.full(images.row_count, np.nan)
            row_scores[images.rows] = np.where(entries >= 0, scores.take(entries), np.nan)
            np.save(output_directory / f"{dataset}.npy", row_scores)


@register("faceqnet_style")
class FaceQnetStyle(QualityAlgorithm):
    """A regressor that the study trains as in FaceQnet, on each image's similarity to its identity's best image."""

    version = 2
    resources = Resources(5000, 0, 100_000)

    train_on: Annotated[Name, Ref("datasets", LEARNS_FROM, ("unfiltered", "measures"))]
    """The training dataset."""
    labeller: Annotated[Name, Ref("recognizers", LEARNS_FROM)]
    """The recognizer whose scores are the labels."""
    identities: PositiveInt = 300
    """Number of training identities, with up to 20 images each."""
    degraded_copies: NonNegativeInt = 2
    """Blurred, occluded, dark or noisy copies to add of each image."""
    width: PositiveInt = 16
    """Channels in the first stage of its IResNet-18."""
    input_size: ImageSize = 64
    """Crops are resized to this many pixels."""
    epochs: PositiveInt = 10
    """Passes over the data."""
    learning_rate: PositiveFloat = 0.003
    """AdamW's peak learning rate."""

    def train(self, job: Job) -> Summary:
        import pandas as pd

        from synthfaces.methods.quality.regressor import train_regressor

        faceset, measures = job.faces("unfiltered"), pd.read_parquet(job.input("measures"))
        return train_regressor(faceset, measures, job.load_recognizer("labeller"), self, *job.get_training_arguments())

    def score(self, job: Job) -> "np.ndarray":
        from synthfaces.methods.quality.regressor import QualityRegressor
        from synthfaces.methods.quality.scoring import score_crops

        return score_crops(job.faces("faceset"), QualityRegressor.load(job.input("weights"), job.runtime))
