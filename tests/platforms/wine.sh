#!/usr/bin/env bash
# wine.sh FOLDER ARGUMENT...: runs the Python for Windows in FOLDER, on this checkout's source.
set -euo pipefail
folder=$(realpath "$1") source=$(realpath "$(dirname "$0")/../../src")
shift

windows() { echo "Z:${1//\//\\}"; }

export WINEPREFIX=$folder/prefix WINEDEBUG=-all
export WINEPATH="$(windows "$folder/python");$(windows "$folder/python/Library/bin")"
export PYTHONPATH="$(windows "$source");$(windows "$folder/packages")"
# No installers for .NET or HTML, and Microsoft's own C libraries, which come with Python.
export WINEDLLOVERRIDES='mscoree,mshtml=;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b'
export KMP_AFFINITY=disabled  # Wine cannot describe the processors to OpenMP
export KMP_BLOCKTIME=0  # or its idle threads spin, and starve the Wine server

if [ ! -e "$folder/.configured" ]; then
    rm -f "$folder/python/DLLs/_wmi.pyd"  # it crashes Wine 8, and Python does without it
    wine winecfg -v win10
    touch "$folder/.configured"
fi
wine "$folder/python/python.exe" "$@" </dev/null 2>&1 | cat  # Python takes only pipes from Wine
