"""Builds tiny models, optimizes them with verification off, and holds the result to eager PyTorch."""

import copy
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import frostfold

randn = torch.randn
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build has no oneDNN")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX's processes, terminals or files")


class Model(nn.Module):
    """`Model(lambda m, x: m.conv(x) * m.gain, conv=..., gain=...)`. Plain tensors become buffers."""

    def __init__(self, body, /, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            if isinstance(member, (nn.Module, nn.Parameter)):
                setattr(self, name, member)
            else:
                self.register_buffer(name, member)
        self.eval()

    def forward(self, *inputs):
        return self.body(self, *inputs)


def parameter(*sizes):
    return nn.Parameter(randn(sizes))


def trained(norm):
    """A norm layer whose values are not the initial zeros and ones, which would hide a wrong fold."""
    with torch.no_grad():
        for name, tensor in (*norm.named_parameters(), *norm.named_buffers()):
            if name in ("weight", "running_var"):
                tensor.uniform_(0.4, 2.5)
            elif tensor.is_floating_point():
                tensor.normal_()
    return norm.eval()


def batch_norm(channels=4, dims=2, **options):
    return trained(getattr(nn, f"BatchNorm{dims}d")(channels, **options))


def conv(**options):
    return nn.Conv2d(**{"in_channels": 4, "out_channels": 4, "kernel_size": 3, "padding": 1} | options)


def cube():
    """An image as wide and high as it is deep, so that a constant on the wrong axis still broadcasts."""
    return randn(2, 4, 4, 4)


def export(model, *inputs, dynamic=None, decomposed=False):
    with warnings.catch_warnings(action="ignore"):
        shapes = None if dynamic is None else (tuple(dynamic),)
        program = torch.export.export(copy.deepcopy(model), clones(inputs), dynamic_shapes=shapes)
        return program.run_decompositions() if decomposed else program


def save(folder, model, *inputs, name="model", **options):
    path = Path(folder, f"{name}.pt2")
    torch.export.save(export(model, *inputs, **options), path)
    return path


def clones(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), values)


def like(inputs):
    return tree_map_only(torch.Tensor, lambda x: torch.randn_like(x) if x.is_floating_point() else x.flip(-1), inputs)


def assert_close(actual, expected, tolerance=None):
    if not isinstance(expected, torch.Tensor):
        assert actual == expected
        return
    tolerance = TOLERANCES.get(expected.dtype, 0) if tolerance is None else tolerance
    magnitudes = expected.detach().abs().double() if expected.dtype != torch.bool else torch.zeros(0)
    ordinary = magnitudes[magnitudes < 1e8]
    scale = max(float(ordinary.max()), 1.0) if ordinary.numel() else 1.0
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def assert_behaves_like(model, candidate, calls, tolerance=None, scribble=True):
    """Outputs, their layouts and what happens to inputs, while the caller scribbles on each output in turn."""
    reference = copy.deepcopy(model)
    for seed, inputs in enumerate(calls):
        observed = []
        for module in (reference, candidate):
            own = clones(inputs)
            torch.manual_seed(seed)
            with torch.no_grad():
                outputs = tree_leaves(module(*own))
                seen = []
                for output in outputs:
                    seen.append(clones(output))
                    if scribble and isinstance(output, torch.Tensor) and 0 not in output.stride():
                        output.fill_(seed % 2)
            observed.append(([*seen, *tree_leaves(own)], [x.is_contiguous() for x in outputs if torch.is_tensor(x)]))
        (expected, were_contiguous), (actual, are_contiguous) = observed
        for one, other in zip(actual, expected, strict=True):
            assert_close(one, other, tolerance)
        assert all(now for now, before in zip(are_contiguous, were_contiguous, strict=True) if before)


def optimized(model, *inputs, dynamic=None, decomposed=False, calls=None, tolerance=None, scribble=True, **options):
    """The report, once the written file has behaved like the model in both stock torch and `frostfold.load`."""
    calls = calls or [inputs, like(inputs), like(inputs)]
    with tempfile.TemporaryDirectory() as folder:
        source, output = save(folder, model, *inputs, dynamic=dynamic, decomposed=decomposed), Path(folder, "out.pt2")
        report = frostfold.optimize(source, output, verify=False, **options).report
        for candidate in (torch.export.load(output).module(), frostfold.load(output)):
            assert_behaves_like(model, candidate, calls, tolerance, scribble)
        if options.get("target", "portable") == "portable" and "pin" not in options:
            again = frostfold.preview(output, **options)
            assert (again.rewrites, again.folded) == ([], []), f"A second run changes {again.rewrites} {again.folded}"
    return report


def ops(report):
    """The ops that are left, without the checks of input dtypes."""
    return {op: count for op, count in report.after.ops_by_kind.items() if op != "_assert_tensor_metadata"}


def refusals(report, rule):
    return " ".join(refusal.detail for refusal in report.refusals if refusal.rule == rule)
