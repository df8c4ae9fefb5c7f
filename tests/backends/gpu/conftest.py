import pytest

from ovenbird.backends.gpu.device import adapters, find_adapter, open_device, subgroup_choices


@pytest.fixture(scope="session", autouse=True)
def gpu():
    """The best adapter's name as a device, even if it is a software one."""
    if not adapters():
        pytest.skip("there is no adapter with Metal, Vulkan or Direct3D 12; `make test-gpu` sets up a software one")
    return f"gpu:{adapters()[0].label}"


@pytest.fixture(params=["subgroups", "portable"])
def features(request, monkeypatch):
    """Runs a test with the adapter's optional features, and without."""
    if request.param == "portable":
        monkeypatch.setenv("OVENBIRD_ISA", "portable")
    elif "subgroup" not in adapters()[0].handle.features:
        pytest.skip("this adapter has no subgroups")


@pytest.fixture
def device(gpu):
    """The open adapter that programs on `gpu` use."""
    adapter = find_adapter(gpu)
    return open_device(adapter, subgroups=subgroup_choices(adapter)[0])
