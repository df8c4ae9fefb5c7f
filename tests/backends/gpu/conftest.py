import pytest

from ovenbird.backends.gpu.adapters import adapters, find_adapter
from ovenbird.backends.gpu.device import open_device
from ovenbird.backends.gpu.lowering.context import Tuning
from ovenbird.backends.gpu.tuning import arithmetics


@pytest.fixture(scope="session")
def gpu():
    """The best adapter's name as a device, even if it is a software one."""
    if not adapters():
        pytest.skip("there is no adapter with Metal, Vulkan or Direct3D 12; `make test-gpu` sets up a software one")
    return f"gpu:{adapters()[0].label}"


@pytest.fixture
def device(gpu):
    """The open adapter that programs on `gpu` use."""
    return open_device(find_adapter(gpu))


@pytest.fixture(params=["optional", "portable"])
def features(request, device, monkeypatch):
    """Runs a test with the adapter's optional features, and without."""
    if request.param == "portable":
        monkeypatch.setenv("OVENBIRD_ISA", "portable")
    elif not device.features:
        pytest.skip("this adapter has no optional features")


@pytest.fixture(autouse=True)
def use_tuning(monkeypatch):
    """A function that puts a tuning in place of the trial's choice. By default it is one that rounds nothing."""

    def use(tuning):
        def chosen(device, disk):
            if not {tuning.prompts, tuning.decoding} <= set(arithmetics(device)):
                pytest.skip("this adapter has no float16")
            return tuning

        monkeypatch.setattr("ovenbird.backends.gpu.self_check.tune", chosen)

    use(Tuning())
    return use


@pytest.fixture
def unchecked(monkeypatch):
    """The test compares with the reference itself, and the check on first use would compile as much again."""
    monkeypatch.setattr("ovenbird.backends.gpu.self_check._checks", lambda *_, **__: ())
