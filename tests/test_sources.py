"""Readers of the supported dataset formats. The seeded loops are property tests."""

import hashlib
import io
import json
import random
import shutil
import tarfile
import zipfile

import pandas as pd
import pytest

from support import create_noise_faceset, write_files
from synthfaces.alignment.detection import is_prealigned
from synthfaces.alignment.settings import ImportSettings
from synthfaces.core.errors import StudyError, UnusableImageError
from synthfaces.core.images import decode_image
from synthfaces.evaluation.filtering import read_groups
from synthfaces.io.models.embedder import _read_dlib_integers
from synthfaces.io.sources.datasets import open_source
from synthfaces.io.sources.packs import RECORDIO_MAGIC, write_recordio
from synthfaces.io.sources.pairs import read_bin
from synthfaces.methods.generators.loading import load_generator

FILES = {"Zoë B/a 1.JPG": b"one", "Zoë B/2.png": b"two", "李/1.jpg": b"three"}
EXPECTED = {(name.split("/")[0], data) for name, data in FILES.items()}


def read_contents(path, root=None):
    return {(file.identity, file.read()) for file in open_source(path, root).files}


def read_list(path):
    return {file.name: file.identity for file in open_source(path).files}


def compute_sha256(data):
    return hashlib.sha256(data).hexdigest()


def corrupt_bytes(data, rng):
    if rng.random() < 0.4:
        return data[: rng.randrange(len(data))]
    corrupted = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        corrupted[min(len(data) - 1, int(rng.expovariate(5 / len(data))))] = rng.randrange(256)
    return bytes(corrupted)


@pytest.mark.parametrize("layout", ["indexed", "flat", "multipart"])
def test_recordio_matches_reference(reference, locator, tmp_path, layout):
    directory = reference / "files/recordio" / layout
    expected = pd.read_csv(directory / "expected.csv", dtype=str)[["key", "label", "sha256"]].to_numpy().tolist()
    for path in (
        directory,
        directory / "train.rec",
        tmp_path / shutil.make_archive(tmp_path / "pack", "zip", directory.parent, layout),
    ):
        source = open_source(path)
        assert [[file.name, file.identity, compute_sha256(file.read())] for file in source.files] == expected
        assert is_prealigned(source, ImportSettings(path="."), locator)


def test_recordio_round_trips_and_detects_truncation(tmp_path):
    for seed in range(60):
        rng, directory = random.Random(seed), tmp_path / str(seed)
        identities = [
            [
                b"".join(
                    rng.choice([RECORDIO_MAGIC, RECORDIO_MAGIC, rng.randbytes(4), rng.randbytes(1)])
                    for _ in range(rng.randint(1, 9))
                )
                for _ in range(3)
            ]
            for _ in range(rng.randint(1, 4))
        ]
        write_recordio(directory, identities, 112)
        assert [(f.identity, f.read()) for f in open_source(directory).files] == [
            (str(i), p) for i, payloads in enumerate(identities) for p in payloads
        ]
        content = (directory / "train.rec").read_bytes()
        (directory / "train.rec").write_bytes(content[: rng.randrange(len(content))])
        with pytest.raises(StudyError, match=r"train\.rec is truncated"):
            open_source(directory)


@pytest.mark.parametrize("kind", ["directory", "zip", "tar", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("prefix", ["", "faces/"])
def test_archive_format_is_detected_from_content(tmp_path, kind, prefix):
    system_files = {".DS_Store": b"x", "__MACOSX/李/._1.jpg": b"x", f"{prefix}李/Thumbs.db": b"x"}
    path = write_files(tmp_path / "images_root", {prefix + name: data for name, data in FILES.items()} | system_files)
    if kind != "directory":
        path = (tmp_path / shutil.make_archive(tmp_path / "archive", kind, path)).rename(tmp_path / "download")
    assert read_contents(path) == EXPECTED


def test_path_traversal_and_symlink_members_are_rejected(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in "ann/1.jpg", "bob/1.jpg", "../out.jpg":
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
        link = tarfile.TarInfo("ann/2.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "a.tar")
        archive.addfile(link)
    files = {file.name: file for file in open_source(tmp_path / "a.tar").files}
    for name, reason in ("../out.jpg", "outside its archive"), ("ann/2.jpg", "a link"):
        with pytest.raises(UnusableImageError, match=reason):
            files[name].read()
    assert [path.name for path in tmp_path.iterdir()] == ["a.tar"]


def test_decompression_bomb_is_rejected_before_reading(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("ann/1.jpg", b"x")
        archive.filelist[0].file_size = 10**9
    member = tarfile.TarInfo("ann/1.jpg")
    member.size = 10**9
    (tmp_path / "a.tar").write_bytes(member.tobuf())
    for name in "a.zip", "a.tar":
        with pytest.raises(StudyError, match="expands to more than 100 times"):
            open_source(tmp_path / name)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_truncated_archive_never_loads_partially(tmp_path, kind):
    image_directory = write_files(tmp_path / "images_root", FILES)
    content = (tmp_path / shutil.make_archive(tmp_path / "archive", kind, image_directory)).read_bytes()
    for length in range(64, len(content), 512 if kind == "tar" else 37):
        (tmp_path / "cut").write_bytes(content[: length - 64 * (kind == "tar") or 512])
        try:
            actual = read_contents(tmp_path / "cut")
        except StudyError as error:
            actual = EXPECTED if "cut" in str(error) else None
        assert actual == EXPECTED


def test_stylegan_identities_come_from_dataset_json(tmp_path):
    manifest = json.dumps({"labels": [["00000/a.png", 3], ["00000/b.png", 7]]}).encode()
    directory = write_files(tmp_path / "set", {"00000/a.png": b"a", "00000/b.png": b"b", "dataset.json": manifest})
    for path in (
        directory,
        directory / "dataset.json",
        tmp_path / shutil.make_archive(tmp_path / "set", "zip", directory),
    ):
        assert read_contents(path) == {("3", b"a"), ("7", b"b")}
    assert not open_source(write_files(directory, {"dataset.json": b'{"labels": null}'})).is_labelled


@pytest.mark.parametrize("prefix", ["", "images/"])
def test_flat_directory_is_unlabelled(tmp_path, prefix):
    source = open_source(
        write_files(tmp_path, {f"{prefix}a.png": b"a", f"{prefix}b.png": b"b", "README.txt": b"hello"})
    )
    assert not source.is_labelled
    assert len({file.identity for file in source.files}) == 3


def test_faceset_opens_as_source(tmp_path):
    faceset = create_noise_faceset(tmp_path, "aab")
    for path in tmp_path, faceset.shards[0]:
        assert read_contents(path) == set(zip("aab", faceset.iter_encoded(), strict=True))


def test_image_list_is_invariant_to_formatting(tmp_path):
    write_files(tmp_path / "images_root", FILES)
    for seed in range(300):
        rng = random.Random(seed)
        separator, newline = rng.choice(["\t", ",", ";", ", ", " ", "   ", "|"]), rng.choice(["\n", "\r\n", "\r"])
        quote = '"' if rng.random() < 0.3 else ""
        rows = [
            [rng.choice([name, name.replace("/", "\\"), f"./{name}"]), str(7 + (data == b"three"))]
            for name, data in FILES.items()
        ]
        rows = [["path", "label"]] * rng.randint(0, 1) + rows
        if separator.strip(" ") and rng.random() < 0.3:
            rows = [row[::-1] for row in rows]
        lines = [
            separator.join(f"{quote}{field}{quote}" for field in row) + newline * rng.randint(1, 2) for row in rows
        ]
        (tmp_path / "list").write_bytes((rng.choice(["", "\ufeff"]) + "".join(lines)).encode())
        assert read_contents(tmp_path / "list", str(tmp_path / "images_root")) == {
            ("7", b"one"),
            ("7", b"two"),
            ("8", b"three"),
        }, lines


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a.jpg,1\nb.jpg\nc.jpg,2\n", "line 2: expected an image path and its identity"),
        (b"a.jpg,1\na.jpg,2\n", "line 2: a.jpg is listed as both '1' and '2'"),
        ("a.jpg,1\n".encode("utf-16"), "is not UTF-8"),
        (b"", "lists no images"),
        (b'a.jpg,"Ann\nLee"\nb.jpg,Bob\n', "line 1: a quotation mark is not closed"),
    ],
)
def test_invalid_image_list_error_names_cause(tmp_path, text, message):
    with pytest.raises(StudyError, match=rf"list\.csv.*{message}"):
        read_list(write_files(tmp_path, {"list.csv": text}) / "list.csv")


def test_spreadsheet_artifacts_do_not_split_identities(tmp_path):
    write_files(tmp_path, {"list.csv": "a.jpg,12\nb.jpg,12.0\nc.jpg,Ann Lee\nd.jpg,Ann\xa0Lee\n".encode()})
    assert set(read_list(tmp_path / "list.csv").values()) == {"12", "Ann Lee"}


def test_header_selects_identity_column(tmp_path):
    write_files(
        tmp_path,
        {"list.csv": b"Faces 2026\nage;Subject ID;file\n30;007;a.jpg\n", "groups.csv": b"Group,Identity\ndark,007\n"},
    )
    assert read_list(tmp_path / "list.csv") == {"a.jpg": "007"}
    assert read_groups(tmp_path / "groups.csv") == ("identity", {"007": "dark"})


def decode_first_images(path):
    for file in open_source(path).files[:3]:
        decode_image(file.read())


@pytest.mark.parametrize(
    ("sample", "read"),
    [
        ("recordio/multipart/train.rec", decode_first_images),
        ("verification/py3_numpy2.bin", read_bin),
        ("verification/py2_numpy.bin", read_bin),
        ("snapshots/idnet-network-snapshot-000200.pkl", load_generator),
        ("zip", decode_first_images),
        ("gztar", decode_first_images),
    ],
)
def test_random_corruption_raises_only_user_errors(reference, tmp_path, sample, read):
    path = (
        reference / "files" / sample
        if "/" in sample
        else tmp_path / shutil.make_archive(tmp_path / "a", sample, write_files(tmp_path / "p", FILES))
    )
    data, rejection_count = path.read_bytes(), 0
    for seed in range(40 if "pkl" in sample else 200):
        (tmp_path / "damaged").write_bytes(corrupt_bytes(data, random.Random(seed)))
        try:
            read(tmp_path / "damaged")
        except (StudyError, UnusableImageError):
            rejection_count += 1
    assert rejection_count >= 10


def test_dlib_integer_decoding():
    for value in random.Random(0).sample(range(1 << 40), 100):
        digits = value.to_bytes(8, "little").rstrip(b"\0")
        assert _read_dlib_integers(b"x" + bytes([len(digits)]) + digits, 1, 1) == ([value], 2 + len(digits))
