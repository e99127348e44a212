"""Pair protocols in the formats of the public benchmarks."""

import hashlib
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from support import write_files
from synthfaces.core.errors import StudyError
from synthfaces.io.sources.datasets import open_source
from synthfaces.io.sources.pairs import read_bin, read_pairs

PAIRS = "2\t1\ns31\t1\t2\ns31\t1\ts32\t1\ns33\t1\t2\ns33\t1\ts34\t10\n"

# Two folds of unequal size, from the images of three identities.
EXPECTED = [
    (b"a1", b"a2", True, 0),
    (b"a1", b"b2", False, 0),
    (b"c1", b"b2", False, 0),
    (b"b1", b"b2", True, 1),
    (b"b1", b"c2", False, 1),
]
KEYS = [identity + number for identity in "abc" for number in "12"]


def compute_sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize("variant", ["py2_bytes", "py2_numpy", "py3_numpy1", "py3_numpy2"])
def test_bin_matches_reference(reference, variant):
    protocol, expected = (
        read_bin(reference / f"files/verification/{variant}.bin"),
        pd.read_csv(reference / "files/verification/expected.csv"),
    )
    actual = [
        [pair.is_mated, compute_sha256(pair.first.read()), compute_sha256(pair.second.read())]
        for pair in protocol.pairs
    ]
    assert (actual, protocol.fold_count) == (expected[["same", "sha256_a", "sha256_b"]].to_numpy().tolist(), 10)


@pytest.mark.parametrize("flags", [[True, False] * 2, np.array([True, False] * 2), list(np.array([1, 0] * 2))])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_bin_accepts_pickle_protocols_and_label_types(tmp_path, flags, protocol):
    (tmp_path / "a.bin").write_bytes(pickle.dumps(([bytes([200 + n]) for n in range(8)], flags), protocol))
    assert [(pair.second.read()[0], pair.is_mated) for pair in read_bin(tmp_path / "a.bin").pairs] == [
        (201, 1),
        (203, 0),
        (205, 1),
        (207, 0),
    ]


@pytest.mark.parametrize(
    "content", [([b"a"] * 7, [True] * 4), {"a": 1}, [b"a"], ([1, 2], [True]), (np.array([b"a", None]), [1])]
)
def test_malformed_bin_is_rejected(tmp_path, content):
    (tmp_path / "a.bin").write_bytes(pickle.dumps(content))
    with pytest.raises(StudyError, match=r"a\.bin is not a verification \.bin"):
        read_bin(tmp_path / "a.bin")


@pytest.fixture
def parse_pairs(orl_directory, tmp_path):
    def read(text):
        (tmp_path / "pairs.txt").write_bytes(text.encode())
        protocol = read_pairs(tmp_path / "pairs.txt", open_source(orl_directory / "test").files)
        return [(pair.first.name, pair.second.name, pair.is_mated) for pair in protocol.pairs], protocol.fold_count

    return read


def test_pair_file_variants_give_the_same_protocol(parse_pairs):
    pairs, fold_count = parse_pairs(PAIRS)
    assert (fold_count, pairs[3]) == (2, ("s33/s33_0001.pgm", "s34/s34_0010.pgm", False))
    lines = PAIRS.splitlines()
    dev_format = "\n".join(["2", *lines[1::2], *lines[2::2]])
    path_table = "".join(f"{a} {b} {int(is_mated)}\n" for a, b, is_mated in pairs)
    windows_csv = "img1,img2,issame\r\n" + "".join(
        f"lfw/{a},lfw/{b},{is_mated}\r\n" for a, b, is_mated in pairs
    ).replace("/", "\\")
    for text in (
        "\ufeff" + PAIRS,
        PAIRS.replace("\n", "\r\n\r\n"),
        PAIRS.replace("\t", "  "),
        PAIRS.replace("\t", ";"),
        dev_format,
        PAIRS.removeprefix("2\t1\n"),
        "name,imagenum1,imagenum2,\n"
        + "".join(line.replace("\t", ",") + "," * (line.count("\t") == 2) + "\n" for line in lines[1:]),
        "".join(f"{a} {int(is_mated)}\r\n{b} {int(is_mated)}\r\n" for a, b, is_mated in pairs),
        path_table,
        windows_csv,
    ):
        assert parse_pairs(text) == (pairs, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PAIRS.replace("s34", "s99"), "line 5: image 10 of 's99' is missing"),
        ("s31/s31_0001.pgm s31/nobody.pgm 1", "line 1: s31/nobody.pgm is missing"),
        (PAIRS.replace("2\t1", "2\t2", 1), "declares 8 pairs, but there are 4"),
        (PAIRS.replace("s31\t1\t2", "s31\t1"), "line 2: expected"),
        (PAIRS.replace("s31\t1\t2", "s31\t1\ts32\t2"), "fold 1 has 0 genuine pairs"),
        ("s31\t1\n" + PAIRS.removeprefix("2\t1\n"), "line 1: expected"),
        ("s31_0001.pgm 1\ns31_0002.pgm 0\n", "line 1: expected"),
        ("s31_0001.pgm s31_0002.pgm 1 3\n", "the header must name the label column 'same'"),
        ("s31_0001.pgm s31_0002.pgm maybe\n", "line 1: expected"),
        ("", "lists no pairs"),
    ],
)
def test_invalid_pairs_error_names_file_and_cause(parse_pairs, text, message):
    with pytest.raises(StudyError, match=rf"pairs\.txt.*{message}"):
        parse_pairs(text)


def read_pair_contents(pairs, image_directory):
    protocol = read_pairs(pairs, open_source(image_directory).files)
    return [(p.first.read(), p.second.read(), p.is_mated, fold) for p, fold in zip(*protocol, strict=True)]


def test_table_with_fold_column_and_extra_columns(tmp_path):
    """The format of BFW, whose rows are not sorted by fold."""
    paths = {key.encode(): f"asian_females/{key[0]}/{key[1]}.jpg" for key in KEYS}
    write_files(tmp_path / "faces", {path: data for data, path in paths.items()})
    rows = [f"{fold + 1},{paths[a]},{paths[b]},{int(is_mated)},7,0.82,F" for a, b, is_mated, fold in EXPECTED]
    text = "\n".join(["fold,p1,p2,label,id1,sphereface,g1", rows[3], *rows[:3], rows[4]])
    for variant in text, "\ufeffBFW 0.1.5\r\n\r\n" + text.replace(",", ";").replace("\n", ";;\r\n").replace("/", "\\"):
        assert (
            read_pair_contents(write_files(tmp_path, {"bfw.csv": variant.encode()}) / "bfw.csv", tmp_path / "faces")
            == EXPECTED
        )


def test_cfp_protocol(tmp_path):
    def get_path(key):
        return f"Data/Images/00{'abc'.index(key[0]) + 1}/{'frontal' if key[1] == '1' else 'profile'}/01.jpg"

    files = {get_path(key): key.encode() for key in KEYS}
    for view, number in ("F", "1"), ("P", "2"):
        lines = [f"{line} ../{get_path(identity + number)}\n" for line, identity in enumerate("abc", start=1)]
        files[f"Protocol/Pair_list_{view}.txt"] = "".join(lines).encode()
    splits = {"01/same": b"1,1\n", "01/diff": b"1,2\n3,2\n", "02/same": b"2,2\r\n", "02/diff": b"2,3\r\n"}
    write_files(tmp_path, files | {f"Protocol/Split/FP/{name}.txt": text for name, text in splits.items()})
    assert (
        read_pair_contents(tmp_path / "Protocol/Split/FP", tmp_path / "Data/Images")
        == read_pair_contents(tmp_path / "Protocol/Split/FP", tmp_path)
        == EXPECTED
    )
    with pytest.raises(StudyError, match="not CFP's Protocol/Split/FF or"):
        read_pair_contents(tmp_path / "Protocol", tmp_path)


def test_agedb_protocol(tmp_path):
    write_files(tmp_path / "AgeDB", {f"{key}_Name_35_f.jpg": key.encode() for key in KEYS})
    splits = np.empty((2, 1), object)
    for fold in range(2):
        fold_pairs = [pair for pair in EXPECTED if pair[3] == fold]
        pairs = np.empty((2, len(fold_pairs)), object)
        for side, column in np.ndindex(pairs.shape):
            pairs[side, column] = {"name": f"{fold_pairs[column][side].decode()}_Name_35_f", "age": 35}
        splits[fold, 0] = {"pairs": pairs, "annot": [1 if pair[2] else -1 for pair in fold_pairs]}
    savemat(tmp_path / "04_FINAL_protocol_30_years.mat", {"splits": splits})
    assert read_pair_contents(tmp_path / "04_FINAL_protocol_30_years.mat", tmp_path / "AgeDB") == EXPECTED
    savemat(tmp_path / "other.mat", {"x": 1})
    with pytest.raises(StudyError, match=r"other\.mat is not one of AgeDB's"):
        read_pair_contents(tmp_path / "other.mat", tmp_path / "AgeDB")
