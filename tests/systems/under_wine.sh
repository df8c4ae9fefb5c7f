#!/usr/bin/env bash
# Runs Python for Windows on this project's source, under Wine. The first call installs it into FOLDER.
#
#   tests/systems/under_wine.sh FOLDER -m ovenbird run model.gguf "Hello"
#
# Needs micromamba, pip 25.1 or later in $PYTHON, and Debian's wine, wine64 and binutils-mingw-w64-x86-64.
set -euo pipefail
project=$(realpath "$(dirname "$0")/../..")
folder=$(realpath -m "$1")
shift
version=3.12
packages=$folder/python/Lib/site-packages

export WINEPREFIX=$folder/wine WINEDEBUG=-all
# Wine's C runtime lacks functions that NumPy calls, so prefer Microsoft's. A crash must not wait for a debugger.
export WINEDLLOVERRIDES="ucrtbase=native,builtin;winedbg.exe=;mscoree=;mshtml="

install_python() {
    micromamba create --yes --quiet --prefix "$folder/python" --platform win-64 --channel conda-forge "python=$version"
    rm -f "$folder/python/DLLs/_wmi.pyd"  # optional, and it crashes Wine 8
    wine winecfg -v win10

    # Rust's standard library wants ProcessPrng, which came after Wine 8. This library forwards it to its older twin.
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$folder/forward.def"
    x86_64-w64-mingw32-ld --shared --entry 0 "$folder/forward.def" -o "$folder/python/bcryptprimitives.dll"
}

install_packages() {
    # pip reads environment markers for this system, so name the packages that others need only on Windows.
    "${PYTHON:-python3}" -m pip install --quiet --upgrade --no-compile --target "$packages" \
        --platform win_amd64 --python-version "$version" --only-binary :all: \
        "$project[audio,litert,openvino]" --group "$project/pyproject.toml:test" colorama tzdata
    rm -r "$packages/ovenbird"  # the source is used where it is
}

[[ -f $folder/python/bcryptprimitives.dll ]] || install_python </dev/null >&2
if ! cmp -s "$project/pyproject.toml" "$folder/installed.toml"; then
    install_packages >&2
    cp "$project/pyproject.toml" "$folder/installed.toml"
fi

unset HF_HUB_ETAG_TIMEOUT  # Windows refuses the very long ones that Linux takes
unset PYTHONDONTWRITEBYTECODE  # starting a process is slow enough here
export PYTHONPATH="Z:$project/src;Z:$project/tests/systems/wine" OVENBIRD_CACHE_DIR="Z:$folder/cache"
# Under Wine, Python cannot start with a redirected file as a standard stream.
wine "$folder/python/python.exe" "$@" </dev/null 2>&1 | cat
