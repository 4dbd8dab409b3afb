import pytest
import torch
from torch import nn

import frostfold
from frostfold.runtime import amx
from tests.support import needs_onednn, randn, save


@needs_onednn
@pytest.mark.parametrize("has_amx", [False, True])
def test_bf16_layers_go_to_onednn_only_with_amx(tmp_path, monkeypatch, has_amx):
    if has_amx and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 kernels for this processor")
    monkeypatch.setattr(amx, "has_amx", lambda: has_amx)
    model = nn.Sequential(nn.Conv2d(4, 12, 3), nn.Flatten(2), nn.Linear(36, 20), nn.GELU()).bfloat16()
    x = randn(2, 4, 8, 8).bfloat16()
    loaded = frostfold.load(save(tmp_path, model, x))
    assert sum(isinstance(each, amx.Amx) for each in loaded._executable.regions.values()) == 2 * has_amx
    torch.testing.assert_close(loaded(x), model(x), rtol=3e-2, atol=3e-2)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
