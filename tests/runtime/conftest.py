import warnings

import pytest

import frostfold
from frostfold.runtime.engine.native.threads import Launcher
from tests.support import save


@pytest.fixture
def launches(monkeypatch):
    """For each native call so far that did not give up, the number of threads that it asked for."""
    seen, launch = [], Launcher.__call__

    def noted(self, table, steps, bases, threads, *rest):
        has_finished = launch(self, table, steps, bases, threads, *rest)
        if has_finished:
            seen.append(threads)
        return has_finished

    monkeypatch.setattr(Launcher, "__call__", noted)
    return seen


@pytest.fixture
def load(tmp_path, launches):
    """Saves a model and loads it. The engine must pass its check, whose calls are not counted among the `launches`."""

    def saved_and_loaded(model, *example, **options):
        path = save(tmp_path, model, *example, **options)
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            module = frostfold.load(path)
        launches.clear()
        return module

    return saved_and_loaded
