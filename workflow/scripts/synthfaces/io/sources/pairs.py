"""Reads pair protocols: LFW, CALFW, CFP, path tables, insightface's `.bin` and AgeDB's `.mat`."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path, PurePosixPath

from synthfaces.core.errors import StudyError
from synthfaces.io.models.pickles import ArrayStub, read_pickle
from synthfaces.io.sources.files import SourceFile, detect_file_format
from synthfaces.io.sources.protocols import FOLD_COUNT, Pair, PairProtocol, assign_folds
from synthfaces.io.sources.text_tables import (
    Line,
    PathIndex,
    TextTable,
    build_image_table,
    build_table,
    is_image_name,
    read_lines,
    require_single_match,
)

PAIR_LABELS = dict.fromkeys(["1", "true", "yes", "same", "genuine", "mated", "match"], True) | dict.fromkeys(
    ["0", "-1", "false", "no", "different", "diff", "impostor", "imposter", "non-mated", "mismatch"], False
)
PAIR_LABEL_TITLE = re.compile(r"(?:is[ _]?)?(?:label|same|match|genuine|mated|target)(?:[ _](?:person|identity|id))?")
FOLD_TITLE = re.compile(r"(?:fold|split)(?:[ _]?(?:id|no|number|index))?")


def read_bin(path: Path) -> PairProtocol:
    """Read an insightface verification `.bin`: a pickle of 2P encoded images and P labels."""
    message = f"{path} is not a verification .bin, which holds a list of 2P encoded images and a list of P labels"
    if path.is_dir() or detect_file_format(path) != "pickle":
        raise StudyError(f"{message}. A benchmark of image files needs the key 'pairs'")
    try:
        stored, flags = read_pickle(path)
        images = [image.to_numpy().tobytes() if isinstance(image, ArrayStub) else image for image in stored]
        flags = flags.to_numpy().tolist() if isinstance(flags, ArrayStub) else flags
        labels = [flag.to_numpy().item() if isinstance(flag, ArrayStub) else flag for flag in flags]
    except (TypeError, ValueError) as error:
        raise StudyError(message) from error
    if not all(isinstance(image, bytes | bytearray) for image in images) or not all(v in (0, 1) for v in labels):
        raise StudyError(message)
    if len(images) != 2 * len(labels):
        raise StudyError(f"{message}; it has {len(images)} images and {len(labels)} labels")
    # The file repeats an image for each of its pairs. Deduplicate, so that it is embedded once.
    files: dict[bytes, SourceFile] = {}
    pair_files = [
        files.setdefault(bytes(image), SourceFile(str(i), str(i), partial(bytes, image)))
        for i, image in enumerate(images)
    ]
    pairs = [Pair(pair_files[2 * i], pair_files[2 * i + 1], bool(label)) for i, label in enumerate(labels)]
    return assign_folds(path, pairs)


def read_matlab_pairs(path: Path, resolve_image: Callable[[str], SourceFile]) -> PairProtocol:
    """Read an AgeDB protocol.

    Each of its `splits` has `pairs` (2, P) of image names without extensions, and `annot` with 1 or -1 per pair.
    """
    from scipy.io import loadmat

    try:
        splits = [split.ravel()[0] for split in loadmat(path)["splits"].ravel()]
        rows = [
            (str(first["name"].item().item()), str(second["name"].item().item()), bool(label == 1), str(fold))
            for fold, split in enumerate(splits)
            for (first, second), label in zip(split["pairs"].T, split["annot"].ravel(), strict=True)
        ]
    # A corrupt file can raise nearly any exception type.
    except Exception as error:
        raise StudyError(f"{path} is not one of AgeDB's protocols, which have 'splits' with 'pairs'") from error
    pairs = [Pair(resolve_image(first), resolve_image(second), label, fold) for first, second, label, fold in rows]
    return assign_folds(path, pairs)


class PairImageResolver:
    """Resolves the image references in a pair list to source files. `location` prefixes error messages."""

    def __init__(self, files: Sequence[SourceFile]) -> None:
        self.files = {file.name: file for file in files}
        self.names = PathIndex(self.files)

    @cached_property
    def _names_by_number(self) -> dict[tuple[str, int], list[str]]:
        """Image 3 of Ann is `Ann_0003.*` or `Ann/3.*`. Spreadsheets write the identity `007` as `7`."""
        numbered = defaultdict(list)
        for file in self.files.values():
            path = PurePosixPath(file.name)
            if is_image_name(file.name) and (match := re.search(r"\d{1,9}$", path.stem)):
                identities = {file.identity or "", path.parent.name, path.stem[: match.start()].rstrip("_")}
                numeric_aliases = {f"#{int(name)}" for name in identities if re.fullmatch(r"\d{1,20}", name)}
                for identity in identities | numeric_aliases:
                    numbered[identity, int(match[0])].append(file.name)
        return numbered

    def has_identity(self, identity: str) -> bool:
        """Return whether `identity` has a numbered image."""
        return any(identity == name for name, _ in self._names_by_number)

    def find_by_path(self, name: str, location: str) -> SourceFile:
        """Return the only file that matches the path `name`, or raise StudyError."""
        return self.files[require_single_match(self.names.find_matches(name), f"{location}: {name}")]

    def find_by_number(self, identity: str, number: str, location: str) -> SourceFile:
        """Return the only image of `identity` with this `number`, or raise StudyError."""
        if not re.fullmatch(r"\d{1,9}", number):
            raise StudyError(f"{location}: '{number}' is not an image number")
        names = self._names_by_number
        matches = names.get((identity, int(number))) or names.get((f"#{identity}", int(number)), [])
        return self.files[require_single_match(matches, f"{location}: image {number} of '{identity}'")]


def _read_pair_lines(path: Path, resolver: PairImageResolver) -> list[Line]:
    try:
        return read_lines(path.read_bytes(), str(path), resolver.names.exists)
    except OSError as error:
        raise StudyError(f"{path} cannot be read ({error.strerror})") from error


def read_pairs(path: Path, files: Sequence[SourceFile]) -> PairProtocol:
    """Read a pair protocol, whose format is detected from its content.

    Args:
        path: A text file, an AgeDB `.mat` file, or a CFP split directory.
        files: The images that the protocol refers to.

    Raises:
        StudyError: If the protocol is malformed, or an image is missing or ambiguous.
    """
    resolver = PairImageResolver(files)
    if path.is_dir():
        return assign_folds(path, list(_read_cfp_pairs(path, resolver)))
    if detect_file_format(path) == "matlab":
        return read_matlab_pairs(path, lambda name: resolver.find_by_path(name, str(path)))
    lines = _read_pair_lines(path, resolver)
    table = build_image_table(lines)
    if not table.rows:
        return _parse_lfw_pairs(path, lines, resolver)
    reader = _parse_two_line_pairs if len(table.image_columns) == 1 else _parse_table_pairs
    return assign_folds(path, list(reader(path, table, resolver)))


def _find_label_and_fold_columns(path: Path, table: TextTable) -> tuple[int, int | None]:
    other_columns = [column for column in range(table.width) if column not in table.image_columns]
    fold_column = next((column for column in other_columns if FOLD_TITLE.fullmatch(table.get_title(column))), None)
    other_columns = [column for column in other_columns if column != fold_column and any(table.get_values(column))]
    titled_columns = [column for column in other_columns if PAIR_LABEL_TITLE.fullmatch(table.get_title(column))]
    label_columns = titled_columns or other_columns
    if len(label_columns) != 1 or len(table.image_columns) != 2:
        raise StudyError(
            f"{path}, line {table.rows[0].number}: expected two image paths, and a label of 1 (mated) or 0. "
            "With more columns, the header must name the label column 'same' and the fold column 'fold'"
        )
    return label_columns[0], fold_column


def _parse_table_pairs(path: Path, table: TextTable, resolver: PairImageResolver) -> Iterator[Pair]:
    label_column, fold_column = _find_label_and_fold_columns(path, table)
    folds = [""] * len(table.rows) if fold_column is None else table.get_values(fold_column)
    columns = map(table.get_values, [*table.image_columns, label_column])
    for line, first, second, label, fold in zip(table.rows, *columns, folds, strict=True):
        location = f"{path}, line {line.number}"
        if not (first and second) or (label or "").lower() not in PAIR_LABELS:
            raise StudyError(f"{location}: expected two image paths, and a label of 1 (mated) or 0")
        if fold is None:
            raise StudyError(f"{location}: this pair has no fold")
        files = resolver.find_by_path(first, location), resolver.find_by_path(second, location)
        yield Pair(*files, PAIR_LABELS[label.lower()], fold or None)


def _parse_two_line_pairs(path: Path, table: TextTable, resolver: PairImageResolver) -> Iterator[Pair]:
    """Parse CALFW and CPLFW. Both lines of a pair have 0 if it is an impostor pair, and otherwise 1 or its fold."""
    mated_labels = {fields[-1] for _, fields in table.rows} - {"0"}
    for position in range(0, len(table.rows), 2):
        lines = table.rows[position : position + 2]
        location = f"{path}, line {lines[0].number}"
        match [fields for _, fields in lines]:
            case [[first, label], [second, second_label]] if label == second_label and label.isdecimal():
                fold = label if label in mated_labels and len(mated_labels) > 1 else None
                files = resolver.find_by_path(first, location), resolver.find_by_path(second, location)
                yield Pair(*files, label in mated_labels, fold)
            case _:
                raise StudyError(
                    f"{location}: expected two paths and 1 or 0, or a pair as two lines of a path and the same label"
                )


def _read_cfp_pairs(directory: Path, resolver: PairImageResolver) -> Iterator[Pair]:
    """Read CFP. Each fold is a directory, whose lines index the lists of frontal and profile images."""
    directory = directory.resolve()
    folds = sorted(file.parent for file in directory.glob("*/same.txt"))
    if directory.name not in ("FF", "FP") or not folds:
        raise StudyError(f"{directory} is a directory, but not CFP's Protocol/Split/FF or Protocol/Split/FP")
    list_files = [directory.parents[1] / f"Pair_list_{view}.txt" for view in directory.name]
    path_lists = [{fields[0]: fields[-1] for _, fields in _read_pair_lines(file, resolver)} for file in list_files]
    for fold in folds:
        for file, is_mated in (fold / "same.txt", True), (fold / "diff.txt", False):
            for number, fields in _read_pair_lines(file, resolver):
                location = f"{file}, line {number}"
                if len(fields) != 2 or not all(map(dict.__contains__, path_lists, fields)):
                    raise StudyError(f"{location}: expected two numbers from the files Pair_list_*.txt")
                first, second = (
                    resolver.find_by_path(paths[key], location) for paths, key in zip(path_lists, fields, strict=True)
                )
                yield Pair(first, second, is_mated, fold.name)


def _parse_lfw_line(fields: list[str], location: str, resolver: PairImageResolver) -> Pair:
    match [field for field in fields if field]:
        case [name, i, j]:
            return Pair(resolver.find_by_number(name, i, location), resolver.find_by_number(name, j, location), True)
        case [name, i, other_name, j]:
            files = resolver.find_by_number(name, i, location), resolver.find_by_number(other_name, j, location)
            return Pair(*files, name == other_name)
    raise StudyError(f"{location}: expected 'name i j' or 'name i other_name j'")


def _parse_lfw_pairs(path: Path, lines: list[Line], resolver: PairImageResolver) -> PairProtocol:
    def is_row(fields: list[str]) -> bool:
        """A truncated first pair must not be parsed as a header."""
        is_complete = len(fields) in (3, 4) and fields[1].isdecimal() and fields[-1].isdecimal()
        return is_complete or (not fields[0].isdecimal() and resolver.has_identity(fields[0]))

    table = build_table(lines, is_row)
    if not table.rows:
        raise StudyError(f"{path} lists no pairs: no line has two image paths, 'name i j' or 'name i other_name j'")
    pairs = [_parse_lfw_line(fields, f"{path}, line {number}", resolver) for number, fields in table.rows]
    header_lines = (fields for number, fields in lines if number < table.rows[0].number)
    if counts := next((fields for fields in header_lines if len(fields) < 3 and all(map(str.isdecimal, fields))), None):
        # LFW's pairsDev files have one fold, and their header gives only its size.
        fold_count, pairs_per_class = [1, *map(int, counts)][-2:]
        _check_declared_counts(path, pairs, fold_count, pairs_per_class)
    else:
        run_lengths = [len(list(run)) for _, run in groupby(pair.is_mated for pair in pairs)]
        is_regular = len(set(run_lengths)) == 1 and len(run_lengths) % 2 == 0 and len(run_lengths) <= 2 * FOLD_COUNT
        fold_count = len(run_lengths) // 2 if is_regular else 1
    if fold_count > 1:
        pairs = [pair._replace(fold=str(number * fold_count // len(pairs))) for number, pair in enumerate(pairs)]
    return assign_folds(path, pairs)


def _check_declared_counts(path: Path, pairs: list[Pair], fold_count: int, pairs_per_class: int) -> None:
    fold_size = 2 * pairs_per_class
    if len(pairs) != fold_count * fold_size:
        raise StudyError(f"{path}: the header declares {fold_count * fold_size} pairs, but there are {len(pairs)}")
    for fold in range(fold_count if fold_count > 1 else 0):
        genuine_count = sum(pair.is_mated for pair in pairs[fold_size * fold : fold_size * (fold + 1)])
        if genuine_count != pairs_per_class:
            raise StudyError(
                f"{path}: fold {fold + 1} has {genuine_count} genuine pairs, but the header declares {pairs_per_class}"
            )
