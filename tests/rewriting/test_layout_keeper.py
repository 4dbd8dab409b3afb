import pytest
from torch import nn

from tests.support import (
    Model,
    batch_norm,
    cube,
    optimized,
    randn,
    trained,
)


def test_layout_after_batch_norm_of_a_transposed_image(onednn_wins):
    model = Model(lambda m, x: m.norm(m.conv(x).sin().mT), conv=nn.Conv2d(4, 4, 2), norm=trained(nn.BatchNorm2d(4)))
    optimized(model, cube(), target="cpu")


def test_layout_where_two_paths_from_a_conv_meet(onednn_wins):
    optimized(Model(lambda m, x: (y := m.conv(x)) + y.sin().cos(), conv=nn.Conv2d(4, 4, 2)), cube(), target="cpu")


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_output_has_eagers_layout_after_a_batch_norm_of_a_permuted_input(decomposed):
    def forward(m, x):
        y = m.norm(x.transpose(1, 2))
        return y * (y.pow(2).mean(-1, keepdim=True) + 0.5).rsqrt()

    report = optimized(Model(forward, norm=batch_norm(4, 1)), randn(3, 4, 4), decomposed=decomposed)
    assert "rms_norm" in report.after.ops_by_kind
