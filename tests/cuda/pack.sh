#!/usr/bin/env bash
# pack.sh BUILD FOLDER: fills FOLDER with gpu.sh, its programs, and the libraries that they need
# beyond the C library. BUILD was configured without HDF5.
set -euo pipefail

build=$1 folder=$2
programs=("$build"/bin/packed.{kernels,train,bandwidth} "$build/reshard")
mkdir -p "$folder/lib"
cp "${programs[@]}" "$(dirname "$0")"/{gpu.sh,peer.py} "$folder"
ldd "${programs[@]}" | awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread)\.so/ { print $3 }' |
    sort -u | xargs -r cp --dereference --target-directory "$folder/lib"
echo "Packed $(du -sm "$folder" | cut -f 1) MB. Copy $folder to the machine, and run gpu.sh in it."
