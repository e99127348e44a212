"""Validates a pretrained recognizer on the packaged ORL faces.

Wrong preprocessing raises no error by itself: it only gives embeddings that do not separate identities.
"""

from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from synthfaces.alignment.warp import warp_face
from synthfaces.core.errors import StudyError
from synthfaces.core.formats import is_own_model
from synthfaces.core.images import decode_image
from synthfaces.core.progress import log
from synthfaces.core.runtime import Runtime
from synthfaces.evaluation.error_rates import ErrorRates
from synthfaces.io.builtin_data import read_orl_image
from synthfaces.io.models.embedder import Embedder
from synthfaces.io.models.preprocessing import PIXEL_RANGES

ORL_IDENTITIES = range(21, 37)
ORL_IMAGE_NUMBERS = (1, 4, 7, 10)
# Equal error rates on these faces. docs/inputs.md lists those of trained models and of raw pixels.
GOOD_EER = 0.03
MAX_TRAINED_EER = 0.1
CHANCE_EER = 0.4


def _load_validation_faces(runtime: Runtime) -> tuple[list[Image.Image], np.ndarray]:
    """Return the aligned crops and their identity labels."""
    # The detector takes over a second to import, and most jobs skip the validation.
    from synthfaces.alignment.locator import FaceLocator

    keys = list(product(ORL_IDENTITIES, ORL_IMAGE_NUMBERS))
    images = [decode_image(read_orl_image(*key)) for key in keys]
    faces = FaceLocator(runtime)(images)
    crops = [warp_face(image, face.landmarks, 112) for image, face in zip(images, faces, strict=True) if face]
    return crops, np.array([identity for (identity, _), face in zip(keys, faces, strict=True) if face])


def _compute_eer(recognizer: Embedder, crops: list[Image.Image], labels: np.ndarray) -> float:
    embeddings = recognizer.embed_images(crops)
    first, second = np.triu_indices(len(labels), 1)
    scores, is_mated = (embeddings @ embeddings.T)[first, second], labels[first] == labels[second]
    return ErrorRates.from_scores(scores[is_mated], scores[~is_mated]).compute_eer()


def validate_recognizer(recognizer: Embedder) -> None:
    """Check that the equal error rate (EER) of `recognizer` on the packaged faces is plausible.

    dlib and the models that synthfaces trained are skipped: their preprocessing is known, and a model that was
    trained on little data may be weak.

    Raises:
        StudyError: If another `pixels` range gives a far lower EER, if the EER is at chance level, or if it is too
            high for a known architecture.
    """
    weights, runtime, preprocessing = recognizer.weights, recognizer.runtime, recognizer.preprocessing
    if not preprocessing.check or weights == "dlib" or (isinstance(weights, Path) and is_own_model(weights)):
        return
    faces = _load_validation_faces(runtime)
    eer = _compute_eer(recognizer, *faces)
    log.info("%s has an EER of %.1f%% on the packaged faces", weights, 100 * eer)
    if eer <= GOOD_EER:
        return
    eer_by_range = {
        pixels: _compute_eer(Embedder(weights, runtime, preprocessing.model_copy(update={"pixels": pixels})), *faces)
        for pixels in PIXEL_RANGES
        if isinstance(weights, Path)
    }
    best_range = min(eer_by_range, key=eer_by_range.__getitem__, default=None)
    if best_range and eer_by_range[best_range] <= min(eer / 3, MAX_TRAINED_EER):
        diagnosis = f"With pixels: {best_range} it has {eer_by_range[best_range]:.1%}, so set that on the recognizer."
    elif eer >= CHANCE_EER:
        diagnosis = "That is no better than chance. The model may be untrained, or not a face recognizer."
    elif eer > MAX_TRAINED_EER and recognizer.has_published_baseline:
        diagnosis = f"That is far too high for a trained {recognizer.kind}. Check that 'weights' names the right file."
    else:
        return
    raise StudyError(
        f"{weights} has an equal error rate of {eer:.1%} on the packaged ORL faces. {diagnosis} "
        "To skip this validation, set check: false on the recognizer."
    )
