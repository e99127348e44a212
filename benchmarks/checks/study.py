"""Runs a small study by the recommended method, from raw images to an audited set, with the library alone."""

from pathlib import Path

import synthfaces as sf
from fixtures import Fixtures
from synthfaces.alignment.locator import FaceLocator
from synthfaces.api.faces import FACES, REJECTED, Faces, ScratchDirectory
from synthfaces.api.models import FaceRecognizer
from synthfaces.core.faceset import FaceSet, write_faceset
from synthfaces.io.builtin_data import read_orl_image
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.methods.generators.deformer import TrainedDeformer
from synthfaces.methods.generators.deformer.training import FrozenRecognizers, train_deformer
from synthfaces.methods.recognizers.iresnet import TrainedRecognizer
from synthfaces.methods.recognizers.iresnet.training import train_recognizer
from synthfaces.methods.samplers.new_identities import NewIdentities
from synthfaces.methods.samplers.new_identities.candidates import CandidateEvaluator
from synthfaces.methods.samplers.new_identities.selection import IdentitySelector, sample_new_identities
from synthfaces.methods.samplers.rendering import Renderer
from synthfaces.privacy.calibration import fit_calibration
from synthfaces.privacy.outcomes import COPY

# The real images that are added to the synthetic set, and that the audit must find.
PLANTED_NAMES = [f"real{index}" for index in range(5)]
MAX_EER = 0.35
TINY_SUBJECTS = {"train": range(1, 7), "test": range(31, 41)}
TINY_IMAGE_NUMBERS = range(1, 4)


def _open_orl(split: str, fixtures: Fixtures) -> Faces:
    """Import ORL's "train" or "test" split, or a small subset of it for tiny fixtures."""
    device = fixtures.runtime.device.type
    if not fixtures.tiny:
        return sf.open_faces(f"orl:{split}", device=device)
    directory = fixtures.create_directory()
    for subject in TINY_SUBJECTS[split]:
        (directory / f"s{subject}").mkdir()
        for number in TINY_IMAGE_NUMBERS:
            (directory / f"s{subject}/{number}.pgm").write_bytes(read_orl_image(subject, number))
    return sf.open_faces(directory, device=device)


def _train_recognizer(faces: FaceSet, fixtures: Fixtures) -> tuple[Path, FaceRecognizer]:
    batch_size, steps = (12, 8) if fixtures.tiny else (32, 200)
    settings = TrainedRecognizer(train_on=["faces"], recipe="small", batch_size=batch_size, steps=steps)
    weights_path = fixtures.create_directory() / "weights"
    train_recognizer([faces], settings, 0, fixtures.runtime, fixtures.create_training_directories(), weights_path)
    return weights_path, FaceRecognizer(weights_path, fixtures.runtime)


def _generate_identities(source: Faces, guide_path: Path, guide: FaceRecognizer, fixtures: Fixtures) -> FaceSet:
    """Train a deformer on `source`, and sample new identities from it."""
    runtime, deformer_path = fixtures.runtime, fixtures.create_directory() / "weights"
    size = {"resolution": 32, "width": 16, "steps": 12, "batch_size": 8} if fixtures.tiny else {"steps": 600}
    training = TrainedDeformer.model_validate({"train_on": "source", "conditioned_on": "guide", **size})
    recognizers = FrozenRecognizers(guide, load_iresnet(guide_path), "guide")
    train_deformer([source], recognizers, training, 0, runtime, fixtures.create_training_directories(), deformer_path)

    # So few source identities span too little of the embedding space for the default `leakage` and `separation`.
    limits = {"identities": 4 if fixtures.tiny else 40, "images_per_identity": 8, "leakage": 0.95, "separation": 0.95}
    sampling = NewIdentities.model_validate({"generator": "deformer", "recipe": "small", "size": source.size, **limits})
    embeddings, renderer = guide.embed(source), Renderer.from_weights(deformer_path, sampling, 0, FaceLocator(runtime))
    calibration = fit_calibration(embeddings, source.labels, runtime.device)
    evaluator = CandidateEvaluator(renderer, guide, embeddings, calibration, sampling)
    directory = fixtures.create_directory()
    sample_new_identities(evaluator, IdentitySelector(sampling, calibration), 99, directory, directory / REJECTED)
    return FaceSet(directory)


def _plant_real_images(synthetic: FaceSet, source: Faces) -> Faces:
    scratch = ScratchDirectory()
    planted_rows = [
        {"image": source.read_image(len(source) // 15 * index), "identity": name, "name": name}
        for index, name in enumerate(PLANTED_NAMES)
    ]
    write_faceset(scratch.path / FACES, [*planted_rows, *synthetic.iter_rows()], source.size)
    return Faces(scratch)


def check_study(fixtures: Fixtures) -> None:
    """Check that the audit finds planted real images, and that both the source and the new set train a recognizer."""
    source, held_out = _open_orl("train", fixtures), _open_orl("test", fixtures)
    guide_path, guide = _train_recognizer(source, fixtures)
    synthetic = _generate_identities(source, guide_path, guide, fixtures)
    print(f"{len(synthetic)} images of {len(synthetic.identities)} new identities, from {len(source)} real images")

    judge = FaceRecognizer("dlib", fixtures.runtime)
    report = sf.audit(_plant_real_images(synthetic, source), source=source, judge=judge, made_with=[guide])
    copies = set(report.withheld["name"][report.withheld["reason"] == COPY])
    print(f"with {len(PLANTED_NAMES)} planted images, the status is '{report.status}', with {len(copies)} copies")
    if missed_names := set(PLANTED_NAMES) - copies:
        raise AssertionError(f"the audit missed the planted images {sorted(missed_names)}")

    for name, recognizer in ("source", guide), ("synthetic", _train_recognizer(synthetic, fixtures)[1]):
        eer = sf.error_rates(recognizer.embed(held_out), held_out.labels).eer
        if eer is None or not eer < MAX_EER:
            raise AssertionError(f"the recognizer trained on the {name} set must have an EER < {MAX_EER}; got {eer}")
        print(f"the recognizer trained on the {name} set has an EER of {eer:.1%} on held-out identities")
