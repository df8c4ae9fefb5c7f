#!/usr/bin/env bash
# Runs Python for 64-bit Arm Linux on this project's source, under qemu-user. The first call installs it into FOLDER.
#
#   QEMU_CPU=neoverse-n1 tests/systems/under_qemu.sh FOLDER -m ovenbird run model.gguf "Hello"
#
# Needs pip 25.1 or later in $PYTHON, and Debian's apt-get and qemu-user.
set -euo pipefail
project=$(realpath "$(dirname "$0")/../..")
folder=$(realpath -m "$1")
shift

install_python() {
    mkdir -p "$folder/lists/partial" "$folder/debs/partial"
    touch "$folder/status"
    local apt=(
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
        -o "Dir::State::Lists=$folder/lists" -o "Dir::State::Status=$folder/status"
        -o "Dir::Cache=$folder" -o "Dir::Cache::Archives=$folder/debs"
    )
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6
    for package in "$folder"/debs/*.deb; do
        dpkg-deb --extract "$package" "$folder"
    done
}

install_packages() {
    local version
    version=$(readlink "$folder/usr/bin/python3")
    "${PYTHON:-python3}" -m pip install --quiet --upgrade --no-compile --target "$folder/packages" \
        --platform=manylinux_2_{17..35}_aarch64 --python-version "${version#python}" --only-binary :all: \
        "$project" hypothesis pytest
    rm -r "$folder/packages/ovenbird"  # the source is used where it is
}

[[ -e $folder/usr/bin/python3 ]] || install_python >&2
if ! cmp -s "$project/pyproject.toml" "$folder/installed.toml"; then
    install_packages >&2
    cp "$project/pyproject.toml" "$folder/installed.toml"
fi

unset PYTHONDONTWRITEBYTECODE  # compiling is slow here
export PYTHONPATH="$project/src:$folder/packages" OVENBIRD_CACHE_DIR="$folder/cache" QEMU_CPU=${QEMU_CPU:-max}
exec qemu-aarch64 -L "$folder" "$folder/usr/bin/python3" "$@"
