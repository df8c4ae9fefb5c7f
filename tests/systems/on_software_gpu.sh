#!/usr/bin/env bash
# Runs a command with Mesa's software Vulkan driver as the only adapter. The first call installs it into FOLDER.
#
#   tests/systems/on_software_gpu.sh FOLDER ovenbird run model.gguf "Hello" --device gpu:llvmpipe
#
# Needs Linux and micromamba.
set -euo pipefail
folder=$(realpath -m "$1")
shift
driver=$folder/share/vulkan/icd.d/lvp_icd.$(uname -m).json
[[ -f $driver ]] ||
    micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
        mesa-lavapipe libvulkan-loader >&2
LD_LIBRARY_PATH=$folder/lib VK_DRIVER_FILES=$driver exec "$@"
