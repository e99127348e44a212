"""The serialization format of torch before 1.6."""

import argparse
import pickle
import random

import pytest
import torch

from checkpoints import save_legacy
from synthfaces.alignment.detectors import WEIGHTS_DIRECTORY
from synthfaces.core.errors import StudyError
from synthfaces.io.models.checkpoints import STORAGE_TYPES, read_checkpoint
from test_sources import corrupt_bytes


def assert_state_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("protocol", [2, 4])
def test_all_dtypes_and_views_round_trip(tmp_path, protocol):
    base = torch.arange(24.0).reshape(4, 6)
    state = {str(dtype): torch.tensor([0, 1, 77]).to(dtype) for dtype in STORAGE_TYPES.values()}
    state |= {"whole": base, "part": base[1:, 2::2].T, "scalar": torch.tensor(3), "empty": torch.zeros(0, 3)}
    state["parameter"] = torch.nn.Parameter(torch.ones(2))
    save_legacy({"state": state, "args": argparse.Namespace(lr=0.1)}, tmp_path / "old.pt", pickle_protocol=protocol)
    assert_state_equal(read_checkpoint(tmp_path / "old.pt")["state"], state)


@pytest.mark.parametrize("name", ["pnet", "rnet", "onet"])
def test_legacy_files_match_torch_load(name):
    path = WEIGHTS_DIRECTORY / f"{name}.pt"
    assert_state_equal(read_checkpoint(path), torch.load(path, weights_only=False))


def test_pickled_module_is_rejected(tmp_path):
    save_legacy(torch.nn.Linear(2, 2), tmp_path / "old.pt")
    with pytest.raises(StudyError, match=r"old\.pt holds a whole pickled model"):
        read_checkpoint(tmp_path / "old.pt")


def test_tensor_exceeding_stored_data_is_rejected(tmp_path):
    path = tmp_path / "old.pt"
    save_legacy({"weight": torch.ones(200)}, path)
    data = path.read_bytes()
    # The number 200 is pickled twice, as the length of the storage and as the shape of the tensor.
    before, between, after = data.split(b"K\xc8")
    huge_length = pickle.dumps(2**40, 2)[2:-1]
    for cause, content in [
        ("truncated", data[:-1]),
        ("no data", data[: data.rindex(b"\x80\x02]")] + pickle.dumps([], 2) + bytes(808)),
        ("larger than the file", before + huge_length + between + b"K\xc8" + after),
        ("out of bounds", before + b"K\xc8" + between + b"K\xc9" + after),
    ]:
        path.write_bytes(content)
        with pytest.raises(StudyError, match=r"old\.pt is damaged") as error_info:
            read_checkpoint(path)
        assert cause in str(error_info.value.__cause__)


def test_random_corruption_error_names_file(tmp_path):
    path, messages = tmp_path / "old.pt", []
    save_legacy(torch.nn.BatchNorm1d(2).state_dict(), path)
    data = path.read_bytes()
    for seed in range(300):
        path.write_bytes(corrupt_bytes(data, random.Random(seed)))
        try:
            read_checkpoint(path)
        except StudyError as error:
            messages.append(str(error))
    assert len(messages) > 150
    assert all("old.pt" in message for message in messages)
