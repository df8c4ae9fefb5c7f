"""The command line, which imports a command when it is run."""

from PyInstaller.utils.hooks import collect_submodules

hiddenimports = collect_submodules("ovenbird.cli")
