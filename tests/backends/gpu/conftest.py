import pytest

from ovenbird.backends.gpu.device import adapters, find_adapter, open_device
from ovenbird.backends.gpu.kernels.tiles import Tile


@pytest.fixture(scope="session")
def gpu():
    """The best adapter's name as a device, even if it is a software one."""
    if not adapters():
        pytest.skip("there is no adapter with Metal, Vulkan or Direct3D 12; `make test-gpu` sets up a software one")
    return f"gpu:{adapters()[0].label}"


@pytest.fixture(params=["subgroups", "portable"])
def features(request, gpu, monkeypatch):
    """Runs a test with the adapter's optional features, and without."""
    if request.param == "portable":
        monkeypatch.setenv("OVENBIRD_ISA", "portable")
    elif not adapters()[0].has_subgroups:
        pytest.skip("this adapter has no subgroups")


@pytest.fixture
def device(gpu):
    """The open adapter that programs on `gpu` use."""
    adapter = find_adapter(gpu)
    return open_device(adapter, subgroups=adapter.has_subgroups)


@pytest.fixture(autouse=True)
def use_tile(monkeypatch):
    """A function that puts a tile in place of the trial's choice. By default it is one that rounds nothing."""

    def use(tile):
        monkeypatch.setattr("ovenbird.backends.gpu.self_check.choose_tile", lambda device, disk: tile)

    use(Tile())
    return use
