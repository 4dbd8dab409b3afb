import pytest
import torch

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def quiet_machine(tmp_path_factory):
    """One thread for each test process, a kernel cache that is not the user's, and no timing unless a test asks."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FROSTFOLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("FROSTFOLD_BENCH", "0")
        patch.setattr("frostfold_cli.terminal.HEARTBEAT_SECONDS", 3600)
        yield


@pytest.fixture
def brief_timing(monkeypatch):
    """The default of users, `optimize` timing its result, but with a few calls only."""
    monkeypatch.delenv("FROSTFOLD_BENCH")
    monkeypatch.setattr("frostfold.api.gain._SECONDS", 0.0)
    monkeypatch.setattr("frostfold.api.gain._LONGEST_CALL_SECONDS", 3600)
    monkeypatch.setattr("frostfold.api.gain.processor_name", lambda device: "Z80")


@pytest.fixture
def onednn_wins(monkeypatch):
    """On layers as small as the tests' ATen measures fastest, and nothing would be lowered.

    Returns the microseconds that each kernel is said to take, for a test to change.
    """
    from frostfold.targets import tuning

    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    costs = {"ATen": 100.0, "MKL packed": 100.0, "fused": 100.0}

    def measure(self, key, set_up):
        return {name: costs.get(name, 10.0) for name in set_up()}

    monkeypatch.setattr(tuning.Tuner, "measure", measure)
    return costs
