#!/bin/sh
# Runs the op and same-bits tests on 64-bit Arm, with the NEON and then the portable kernels, under qemu-user.
# Needs Debian's apt-get and qemu-user. Usage: under_qemu.sh FOLDER [pytest arguments]
set -eu
root=$(realpath -m "$1"); shift

if [ ! -d "$root/site" ]; then
    mkdir -p "$root/lists/partial" "$root/debs/partial"
    : >"$root/status"
    apt="apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
         -o Dir::State::Lists=$root/lists -o Dir::State::Status=$root/status -o Dir::Cache=$root -o Dir::Cache::Archives=$root/debs"
    $apt update
    $apt install --download-only --no-install-recommends -y python3 libstdc++6
    for package in "$root"/debs/*.deb; do dpkg-deb -x "$package" "$root"; done
    version=$(basename "$(readlink "$root/usr/bin/python3")" | sed s/python//)
    python3 -m pip install -q --target "$root/site" --only-binary :all: --python-version "$version" \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        gguf hypothesis llvmlite numpy platformdirs psutil pytest
fi

for isa in neon-dotprod portable; do
    echo "== $isa"
    OVENBIRD_ISA=$isa OVENBIRD_CACHE_DIR="$root/cache" PYTHONPATH="$root/site:src" \
        qemu-aarch64 -cpu max -L "$root" "$root/usr/bin/python3" -m pytest -q -p no:cacheprovider \
        tests/backends/test_ops.py tests/backends/cpu/test_same_bits.py -k "not openvino" "$@"
done
