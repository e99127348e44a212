"""Identity labels in the common dataset layouts, on six real identities with four images each."""

import io
import json
import tarfile
from collections import defaultdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import write_files
from synthfaces.alignment.labels import assign_identities
from synthfaces.alignment.settings import ImportSettings
from synthfaces.core.errors import StudyError
from synthfaces.io.sources.datasets import read_source
from synthfaces.io.sources.packs import write_recordio

IDENTITY_COUNT, IMAGES_PER_IDENTITY = 6, 4
ROWS = [(identity, index) for index in range(IMAGES_PER_IDENTITY) for identity in range(IDENTITY_COUNT)]


@pytest.fixture(scope="module")
def images(orl_faces):
    return {(identity, index): orl_faces.read_image(10 * identity + index) for identity, index in ROWS}


@pytest.fixture
def read_labelled_source(locator):
    def read_and_label(path, **settings):
        return assign_identities(
            read_source(path, settings.get("root")), ImportSettings(path=".", **settings), locator, str(path)
        )

    return read_and_label


@pytest.fixture
def has_correct_labels(images):
    """A predicate: whether each label of a source has all the images of exactly one identity."""

    def check_labels(source):
        rows, rows_by_label = {data: row for row, data in images.items()}, defaultdict(set)
        for file in source.files:
            if file.identity and file.read() in rows:
                rows_by_label[file.identity].add(rows[file.read()])
        return sorted(map(sorted, rows_by_label.values())) == [
            [(p, n) for n in range(IMAGES_PER_IDENTITY)] for p in range(IDENTITY_COUNT)
        ]

    return check_labels


def write_layout(directory, images, pattern):
    names = {
        row: pattern(*row) if callable(pattern) else pattern.format(p=row[0], n=row[1], g=row[0] % 2, h=row[1] % 2)
        for row in ROWS
    }
    return write_files(directory, {names[row]: images[row] for row in ROWS})


@pytest.mark.parametrize(
    ("pattern", "groups"),
    [
        ("p{p}/{n}.png", {None}),
        ("test/data/race{g}/m.{p}/{n}.png", {"race0", "race1"}),
        ("p{p}/session{h}/{n}.png", {None}),
        ("race{g}/p{p}/session{h}/{n}.png", {"race0", "race1"}),
        (lambda p, n: f"race{p % 2}/{p // 2}/{n}.png", {"race0", "race1"}),
        (lambda p, n: f"{['train', 'val'][p % 2]}/p{p}/{n}.png", {None}),
        (lambda p, n: f"{['train', 'test'][n % 2]}/p{p}/{n}.png", {None}),
        (lambda p, n: f"{['train', 'test'][p % 2]}/{p // 2}/{n}.png", {None}),
        ("images/p{p}/{n}.jfif", {None}),
    ],
)
def test_identity_is_detected_at_any_directory_level(
    images, read_labelled_source, has_correct_labels, tmp_path, pattern, groups
):
    source = read_labelled_source(write_layout(tmp_path, images, pattern))
    assert has_correct_labels(source)
    assert {file.group for file in source.files} == {None}
    if groups != {None}:
        source = read_labelled_source(tmp_path, group_from=r"(race\d)/", check_labels=False)
        assert {file.group for file in source.files} == groups


@pytest.mark.parametrize("pattern", ["images/p{p}/{n}.png", "images/{p}_{n}.png"])
def test_docs_directory_does_not_affect_labels(images, read_labelled_source, has_correct_labels, tmp_path, pattern):
    source = read_labelled_source(
        write_files(
            write_layout(tmp_path, images, pattern), {"docs/teaser.png": images[0, 0] + b"x", "docs/a.txt": b"x"}
        )
    )
    assert has_correct_labels(source) if "/p" in pattern else not source.is_labelled


def write_tar(path, members, mode="w"):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))


@pytest.mark.parametrize("shard_count", [1, 3])
@pytest.mark.parametrize(
    ("extension", "format_sidecar"),
    [
        ("cls", lambda p: f"{p}\n"),
        ("json", lambda p: json.dumps({"width": 112, "gender": "mf"[p % 2], "person_id": p})),
        ("json", lambda p: json.dumps({"who": f"n{p}", "score": 0.5})),
    ],
)
def test_webdataset_labels_come_from_sidecar_files(
    images, read_labelled_source, has_correct_labels, tmp_path, shard_count, extension, format_sidecar
):
    for shard_index in range(shard_count):
        members = {}
        for key, row in enumerate(ROWS[shard_index::shard_count]):
            members |= {f"{key:04d}.png": images[row], f"{key:04d}.{extension}": format_sidecar(row[0]).encode()}
        write_tar(tmp_path / f"set/part-{shard_index}.tar", members, "w:gz" if shard_index else "w")
    source = read_labelled_source(tmp_path / ("set" if shard_count > 1 else "set/part-0.tar"))
    assert has_correct_labels(source)
    assert len(source.files) == len(ROWS)


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_hugging_face_metadata_file_provides_labels(images, read_labelled_source, has_correct_labels, tmp_path, name):
    lines = {
        "metadata.csv": ["file_name,label", *(f"{p}-{n}.png,{p}" for p, n in ROWS)],
        "metadata.jsonl": [json.dumps({"file_name": f"{p}-{n}.png", "label": p}) for p, n in ROWS],
    }
    write_layout(
        write_files(tmp_path, {f"train/{name}": "\r\n".join(lines[name]).encode("utf-8-sig")}),
        images,
        "train/{p}-{n}.png",
    )
    assert has_correct_labels(read_labelled_source(tmp_path))


@pytest.mark.parametrize("to_image_cell", [lambda data: {"bytes": data, "path": None}, lambda data: data])
def test_hugging_face_parquet_provides_labels(
    images, read_labelled_source, has_correct_labels, tmp_path, to_image_cell
):
    features = {"label": {"_type": "ClassLabel", "names": [f"Name {p}" for p in range(IDENTITY_COUNT)]}}
    (tmp_path / "data").mkdir()
    for shard_index in range(2):
        rows = ROWS[shard_index::2]
        table = pa.table(
            {"image": [to_image_cell(images[row]) for row in rows], "age": [30] * 12, "label": [p for p, _ in rows]}
        )
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        pq.write_table(table, tmp_path / f"data/train-0000{shard_index}-of-00002.parquet", row_group_size=5)
    source = read_labelled_source(tmp_path)
    assert has_correct_labels(source)
    assert source.files[0].identity == "Name 0"
    (tmp_path / "data/train-00001-of-00002.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(StudyError, match=r"00001-of-00002\.parquet is a damaged"):
        read_labelled_source(tmp_path)


def test_recordio_with_single_label_requires_complete_list(images, read_labelled_source, has_correct_labels, tmp_path):
    write_recordio(tmp_path / "pack", [[images[row] for row in ROWS]], 112)
    with pytest.raises(StudyError, match="every picture has the label '0', so a file of labels is probably missing"):
        read_labelled_source(tmp_path / "pack")
    lines = [f"{key}\t{p}/{n}.jpg\n" for key, (p, n) in enumerate(ROWS, start=1)]
    write_files(tmp_path, {"pack/list.txt": "".join(lines).encode()})
    assert has_correct_labels(read_labelled_source(tmp_path / "pack"))
    assert has_correct_labels(read_labelled_source(tmp_path / "pack/train.rec"))
    write_files(tmp_path, {"pack/list.txt": "".join(lines[:-2]).encode()})
    with pytest.raises(StudyError, match=r"list\.txt is cut short"):
        read_labelled_source(tmp_path / "pack")


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("", "{name} {p}"),
        ("", "{p} {name}"),
        ("", "{row}\t{p}\t{name}"),
        ("", "{name} {p} 38.2 51.6 73.5 51.5"),
        ("", "{name},{sex},{p}"),
        ("", "{name},{g},{p}"),
        ("", "{name},{age},{p}"),
        ("file,gender,age,subject\n", "{name},{sex},{age},{p}"),
        ("file;Geschlecht;Proband\n", "{name};{g};{p}"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_identity_column_is_detected_in_image_list(
    images, read_labelled_source, has_correct_labels, tmp_path, header, line, newline
):
    write_layout(tmp_path, images, "all/{p}-{n}.png")
    records = [
        {"name": f"all/{p}-{n}.png", "p": p, "g": p % 2, "sex": "MF"[p % 2], "age": 20 + (p + 5 * n) % 11}
        for p, n in ROWS
    ]
    text = header + "".join(line.format(row=row, **record) + "\n" for row, record in enumerate(records))
    (tmp_path / "list.txt").write_text(text, "utf-8" if newline == "\n" else "utf-8-sig", newline=newline)
    assert has_correct_labels(read_labelled_source(tmp_path / "list.txt"))


def test_list_without_labels_uses_directory_names(images, read_labelled_source, has_correct_labels, tmp_path):
    write_tar(tmp_path / "photos.tar", {f"top/p{p}/{n}.png": images[p, n] for p, n in ROWS})
    (tmp_path / "list.txt").write_text("".join(f"p{p}/{n}.png\n" for p, n in ROWS))
    assert has_correct_labels(read_labelled_source(tmp_path / "list.txt", root=str(tmp_path / "photos.tar")))


def test_gender_column_is_group_not_identity(images, read_labelled_source, tmp_path):
    write_layout(tmp_path, images, "{p}-{n}.png")
    (tmp_path / "list.txt").write_text("".join(f"{p}-{n}.png {['male', 'female'][p % 2]}\n" for p, n in ROWS))
    source = read_labelled_source(tmp_path / "list.txt")
    assert (source.is_labelled, {file.group for file in source.files}) == (False, {"male", "female"})
    (tmp_path / "list.txt").write_text("".join(f"{p}-{n}.png {p % 2}\n" for p, n in ROWS))
    with pytest.raises(StudyError, match="its 2 labels are probably an attribute, such as the gender"):
        read_labelled_source(tmp_path / "list.txt")


def test_leading_rows_with_unknown_extension_are_not_a_header(tmp_path):
    (tmp_path / "list.txt").write_text("a.heic 1\nb.xyz 1\nc.jpg 2\n")
    assert [file.name for file in read_source(tmp_path / "list.txt").files] == ["a.heic", "b.xyz", "c.jpg"]


def test_inconsistent_labels_are_rejected_unless_configured(images, read_labelled_source, has_correct_labels, tmp_path):
    write_layout(tmp_path, images, lambda p, n: f"batch{(p + n) % IDENTITY_COUNT}/s{p}_{n}.png")
    with pytest.raises(StudyError, match=r"(?s)'folder 1' do not show one person.*batches of files.*identity_from"):
        read_labelled_source(tmp_path)
    assert has_correct_labels(read_labelled_source(tmp_path, identity_from=r"(s\d)_\d\.png"))
    assert not read_labelled_source(tmp_path, identity_from="none").is_labelled
    assert read_labelled_source(tmp_path, check_labels=False).identity_from == "folder 1"
    with pytest.raises(StudyError, match=r"(?s)nothing called 'subject'.*folder 1: 6 different"):
        read_labelled_source(tmp_path, identity_from="subject")


def test_two_label_columns_are_ambiguous_without_images(read_labelled_source, tmp_path):
    (tmp_path / "list.csv").write_text("a.jpg,1,30\nb.jpg,2,41\n")
    with pytest.raises(StudyError, match="several columns that could be the identity"):
        read_labelled_source(tmp_path / "list.csv")
    assert [file.identity for file in read_labelled_source(tmp_path / "list.csv", identity_from="column 3").files] == [
        "30",
        "41",
    ]


def test_ffhq_shard_directories_are_not_identities(images, read_labelled_source, tmp_path):
    write_layout(tmp_path, images, lambda p, n: f"images1024x1024/{1000 * n:05d}/{1000 * n + p:05d}.png")
    assert not read_labelled_source(tmp_path).is_labelled
