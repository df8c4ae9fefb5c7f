"""The server's chat page."""

from PyInstaller.utils.hooks import collect_data_files

datas = collect_data_files("ovenbird.server")
