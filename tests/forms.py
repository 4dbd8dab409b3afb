"""A fixture that runs a test for each target, on default and decomposed graphs."""

import pytest

from tests.support import optimized


@pytest.fixture(params=["portable", "portable-decomposed", "cpu", "cpu-decomposed"])
def check(request, onednn_wins):
    target, _, decomposed = request.param.partition("-")
    return lambda *args, **options: optimized(*args, target=target, decomposed=bool(decomposed), **options)
