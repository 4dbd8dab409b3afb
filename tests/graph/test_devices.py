import pytest
import torch

import frostfold
from frostfold.graph import devices


@pytest.mark.parametrize("name", ["cuda:99", "mps:99", "xpu:99"])
def test_a_device_that_is_not_available_is_refused(name):
    assert not devices.is_available(name)
    with pytest.raises(frostfold.UnusableInput, match=f"Cannot use {name}"):
        devices.require_device(name)


def test_full_precision_covers_recurrent_layers_and_leaves_an_inherited_setting_inherited():
    rnn = torch.backends.mkldnn.rnn
    with torch.backends.flags(fp32_precision="tf32"):
        with devices.full_precision(torch.device("cpu")):
            assert rnn.fp32_precision == "ieee"
        assert rnn.fp32_precision == "tf32"
    assert rnn.fp32_precision == "none"
