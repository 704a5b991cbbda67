#!/bin/sh
# Installs the system's headless OpenGL library on a Linux machine that has none.
# Usage: install-gl.sh PYTHON, where PYTHON can import allweather.
set -eu

"$1" -c 'from allweather.envs.mujoco.gl import find_backend; find_backend()' 2>/dev/null && exit 0

sudo=""
[ "$(id -u)" -eq 0 ] || sudo="sudo "
if command -v apt-get >/dev/null; then
    install="${sudo}apt-get update && ${sudo}apt-get install -y libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri"
elif command -v dnf >/dev/null; then
    install="${sudo}dnf install -y mesa-libEGL mesa-libGL mesa-dri-drivers"
else
    echo "Rendering needs a headless OpenGL library. Install Mesa's EGL, then run make again." >&2
    exit 1
fi
echo "Rendering needs a headless OpenGL library, and this machine has none. Installing it with:"
echo "    $install"
sh -c "$install"
