"""`ovenbird devices`"""

from contextlib import suppress

from ovenbird.base.errors import DeviceError
from ovenbird.cli.flags import JsonFlag
from ovenbird.cli.terminal import show_json, show_table


def devices(as_json: JsonFlag = False) -> None:
    """List the values that --device can take on this machine."""
    from ovenbird.backends.cpu.codegen.compiler import host
    from ovenbird.base.host import usable_cores

    found = {
        "cpu": f"kernels compiled for {host()[1]}, {usable_cores()} threads (the default)",
        "reference": "plain NumPy: slow, for checking the others",
    }
    with suppress(DeviceError):  # OpenVINO is not installed
        from ovenbird.backends.openvino.devices import list_devices

        found |= list_devices()
    if as_json:
        show_json(found)
    else:
        show_table(("device", "description"), found.items())
