import compileall
import importlib
import py_compile
import shutil
import sys

import pytest

from ovenbird.base.code import code_digest


def as_source(folder):
    return folder


def as_bytecode(folder):
    compileall.compile_dir(
        folder, quiet=1, legacy=True, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH
    )
    for source in folder.rglob("*.py"):
        source.unlink()
    return folder


def as_archive(folder):
    return shutil.make_archive(folder, "zip", as_bytecode(folder))


def as_executable(folder):
    """As PyInstaller does it: the package's folder has only data."""
    shutil.move(folder / "app/kernels/inner/code.py", sys.executable)
    shutil.rmtree(folder / "app/kernels")
    return folder


@pytest.mark.parametrize("install", [as_source, as_bytecode, as_archive, as_executable])
def test_the_digest_follows_the_code_however_it_is_installed(install, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "executable"))

    def digests(code):
        """Those of two starts."""
        folder = tmp_path / "site"
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "app/kernels/inner").mkdir(parents=True)
        (folder / "app/__init__.py").touch()
        (folder / "app/kernels/inner/code.py").write_text(code)
        monkeypatch.syspath_prepend(install(folder))
        importlib.invalidate_caches()
        try:
            return {code_digest.__wrapped__("app.kernels") for _ in range(2)}
        finally:
            del sys.modules["app"]

    old, new = digests("version = 9"), digests("version = 10")
    assert len(old) == len(new) == 1
    assert old != new
