from contextlib import nullcontext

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


def settings():
    """Each as it is, and as it is under a change from above, which shows whether it inherits."""
    cudnn, found = torch.backends.cudnn, []
    for from_above in (torch.backends.fp32_precision, "ieee"):
        with torch.backends.flags(fp32_precision=from_above):
            found += [each.fp32_precision for each in (cudnn, cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul)]
    return [*found, cudnn.allow_tf32]


@pytest.mark.parametrize("from_above", ["none", "tf32"])
def test_the_settings_of_a_gpu_come_back_when_the_last_user_is_done(monkeypatch, from_above):
    monkeypatch.setattr(devices, "callers_precision", nullcontext)  # autocast needs the GPU
    gpu = torch.device("cuda")
    with torch.backends.flags(fp32_precision=from_above):
        before, first, second = settings(), devices.full_precision(gpu), devices.full_precision(gpu)
        assert devices.reduces_precision(gpu)
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert not devices.reduces_precision(gpu)
        assert settings() == before
