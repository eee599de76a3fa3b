#!/usr/bin/env bash
# arm.sh FOLDER ARGUMENT...: runs the Python for Linux on ARM in FOLDER, on this checkout's source.
set -euo pipefail
folder=$(realpath "$1") source=$(realpath "$(dirname "$0")/../../src")
shift

# QEMU looks for each file under this root first. PyTorch crashes on the host's own cpuinfo.
root=$folder/root
mkdir -p "$root/proc"
ln -sfn /usr/aarch64-linux-gnu/lib "$root/lib"
for ((cpu = 0; cpu < $(nproc --all); cpu++)); do
    registers=$root/sys/devices/system/cpu/cpu$cpu/regs/identification
    mkdir -p "$registers"
    echo 0x00000000414fd0c1 >"$registers/midr_el1"
    printf '%s\t: %s\n' processor $cpu Features 'fp asimd atomics fphp asimdhp asimdrdm asimddp' \
        'CPU implementer' 0x41 'CPU architecture' 8 'CPU variant' 0x4 'CPU part' 0xd0c \
        'CPU revision' 1
    echo
done >"$root/proc/cpuinfo"

export PYTHONPATH=$source:$folder/packages
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" "$folder/python/bin/python3.12" "$@"
