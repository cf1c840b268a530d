from pathlib import Path

import pytest
import torch

from certgap.errors import InputError
from certgap.networks import Network, lenet
from certgap.networks.weights import check_intact, read_file


@pytest.mark.parametrize("damage", [bytes(8192), b"\x55"], ids=["zeroed", "one byte"])
@pytest.mark.parametrize("read", [check_intact, read_file, lambda path: Network("lenet", weights=path)])
def test_a_file_that_fails_its_checksum_is_refused(read, damage):
    torch.save(lenet().state_dict(), "model.pt")
    read("model.pt")
    with Path("model.pt").open("r+b") as file:
        file.seek(500_000)
        file.write(damage)
    with pytest.raises(InputError, match="model.pt is damaged.*again"):
        read("model.pt")


def test_files_without_checksums_load():
    state = lenet().state_dict()
    torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, "unchecked.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    for path in ("legacy.pt", "unchecked.pt"):
        torch.testing.assert_close(read_file(path), state)
