import pytest
import torch

from tests.devices.stand_in import DEVICE, stand_in


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda":
        yield torch.device("cuda", 0)
    else:
        with stand_in():
            yield DEVICE
