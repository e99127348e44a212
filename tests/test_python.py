"""The Python interface, and the example of docs/python.md."""

import gc
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import synthfaces as sf
from support import read_code_block, write_files
from synthfaces.core import progress


def test_documented_example(orl_directory, small_generator, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(orl_directory / "test", "photos")
    shutil.copy(small_generator, "deformer.safetensors")
    exec(read_code_block("python.md", "python"), names := {})
    assert "100 faces of 10 people" in capsys.readouterr().out
    assert names["rates"].eer < 0.02
    assert len(names["mine"].identities) == 10
    # The generator reproduces ten real identities, so its set must not be cleared.
    assert (names["verdict"].status != "cleared", names["may_be_shared"]) == (True, [])


def test_progress_bar_shows_only_in_the_python_interface(orl_directory, monkeypatch, capsys):
    monkeypatch.setattr(progress, "BAR_DELAY_SECONDS", 0)
    faces = sf.open_faces(orl_directory / "test")
    assert re.search(r"aligning: 100%.* 100/100", capsys.readouterr().err)
    recognizer = sf.load_recognizer("dlib")
    recognizer.embed(faces)
    assert "embedding: 100%" in capsys.readouterr().err
    progress.Progress("a job's task", 1).advance(1)
    assert not capsys.readouterr().err


def test_import_does_not_load_torch_numpy_or_pydantic():
    program = "import sys, synthfaces; print(*sys.modules)"
    assert not {"torch", "numpy", "pydantic"} & set(subprocess.getoutput(f"{sys.executable} -c '{program}'").split())


def test_pil_images_match_their_files_and_scratch_directory_is_deleted(orl_directory):
    files, recognizer = sorted((orl_directory / "test/s31").iterdir()), sf.load_recognizer("dlib", precision="fp32")
    faces = sf.open_faces([*map(Image.open, files), Image.new("L", (99, 99))])
    assert faces.rejected["reason"].tolist() == ["no face found"]
    assert np.allclose(recognizer.embed(faces), recognizer.embed(sf.open_faces(orl_directory / "test/s31")), atol=1e-5)
    directory = faces.directory
    del faces
    gc.collect()
    assert not directory.exists()


def test_audit_withholds_copy_and_dependent_judge_cannot_clear(shared, orl_directory, tmp_path):
    non_mated = [min(directory.iterdir()) for directory in sorted((shared / "faces/lfw/train").iterdir())[:60]]
    files = {
        f"{n}/1.jpg": file.read_bytes() for n, file in enumerate([*non_mated, orl_directory / "train/s01/s01_0001.pgm"])
    }
    faces, source, judge = (
        sf.open_faces(write_files(tmp_path, files)),
        sf.open_faces("orl:train"),
        sf.load_recognizer("dlib"),
    )
    verdict = sf.audit(faces, source=source, judge=judge)
    assert (verdict.outcome, verdict.status) == ("real people found", "partly cleared")
    assert verdict.passed.sum() >= 55
    assert verdict.withheld.set_index("identity")["real_picture"]["60"] == "s01/s01_0001.pgm"
    assert not sf.audit(faces, source=source, judge=judge, made_with=[sf.load_recognizer("dlib")]).passed.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sf.open_faces("no/such"), "no/such does not exist"),
        (lambda: sf.open_faces("orl:test", alined=True), "did you mean 'aligned'"),
        (lambda: sf.load_recognizer("none.pt"), "none.pt is not a file"),
        (lambda: sf.load_recognizer("dlib").embed([Image.new("L", (9, 9))]), "through open_faces first"),
        (lambda: sf.error_rates(np.ones((3, 4)), [1, 2]), "expected N embeddings and N labels"),
    ],
)
def test_invalid_arguments_raise_study_error(call, message):
    with pytest.raises(sf.StudyError, match=message):
        call()
