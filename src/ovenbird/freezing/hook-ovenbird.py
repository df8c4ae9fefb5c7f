"""The library. Backends, architectures and readers are imported by name, on first use."""

from PyInstaller.utils.hooks import (
    collect_data_files,
    collect_dynamic_libs,
    collect_entry_point,
    collect_submodules,
    copy_metadata,
)

_LEFT_OUT = ("ovenbird.__main__", "ovenbird.cli", "ovenbird.freezing", "ovenbird.server")  # unless they are imported

datas, hiddenimports = collect_entry_point("ovenbird.architectures")
datas += collect_data_files("ovenbird", excludes=["server"])
datas += copy_metadata("ovenbird", recursive=True)  # some libraries, such as llguidance, look up their own version
hiddenimports += collect_submodules("ovenbird", lambda name: not name.startswith(_LEFT_OUT))

# The extras open their own libraries by name. Where one is not installed, nothing is found.
binaries = collect_dynamic_libs("ai_edge_litert")
binaries += collect_dynamic_libs("openvino", search_patterns=["*.dll", "*.dylib", "lib*.so*"])
datas += collect_data_files("openvino", includes=["libs/*.json"])
