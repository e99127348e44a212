"""Recognizers that the study does not train: pretrained models, and supplied embeddings or scores."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from synthfaces.evaluation.settings import ScoringSettings
from synthfaces.io.models.preprocessing import Preprocessing
from synthfaces.methods import LEARNED_ELSEWHERE_FROM, Names, RecognizerMethod, Ref, Weights, register
from synthfaces.methods.base import SuppliedMatcher

if TYPE_CHECKING:
    from synthfaces.io.supplied import SampleIndex


@register("pretrained")
class PretrainedRecognizer(RecognizerMethod, Preprocessing, Weights):
    """A pretrained recognizer: `dlib`, EdgeFace, an IResNet, facenet-pytorch's model, or an ONNX file."""

    trained_on: Annotated[Names, Ref("datasets", LEARNED_ELSEWHERE_FROM)] = []
    """All of its training datasets. If an ID-3 omits this, the datasets of its generator remain unchecked."""

    @property
    def may_be_iresnet(self) -> bool:
        return self.weights != "dlib"


@register("embeddings")
class EmbeddingsMatcher(SuppliedMatcher):
    """An external matcher's embeddings, compared by cosine: an `.npz` of `names` and `embeddings`, or a table."""

    def read(
        self, path: Path, sample_index: "SampleIndex", scoring: ScoringSettings, seed: int, output_directory: Path
    ) -> None:
        from synthfaces.methods.recognizers.supplied_scores import compare_embeddings

        compare_embeddings(path, sample_index, scoring, seed, output_directory)


@register("scores")
class ScoresMatcher(SuppliedMatcher):
    """An external matcher's scores for `results/private/pairs/DATASET.csv`: two image names and a score per row."""

    column: str | None = None
    """Name of the score column. By default the only such column."""
    lower_is_better: bool = False
    """Whether the scores are distances instead of similarities."""

    def read(
        self, path: Path, sample_index: "SampleIndex", scoring: ScoringSettings, seed: int, output_directory: Path
    ) -> None:
        from synthfaces.methods.recognizers.supplied_scores import import_pair_scores

        import_pair_scores(path, self, sample_index, scoring, seed, output_directory)
