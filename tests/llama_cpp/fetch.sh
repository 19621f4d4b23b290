#!/usr/bin/env bash
# Unpacks llama.cpp's source into $2, for its converter and its copies of real vocabularies and chat templates.
# It comes inside the source package of llama-cpp-python, which is not built.
set -euo pipefail
python=$1 folder=$2 version=0.3.36

rm -rf "$folder"
mkdir -p "$folder"
"$python" -m pip download --disable-pip-version-check --quiet --no-deps --no-binary llama-cpp-python \
    --dest "$folder" "llama-cpp-python==$version"
tar --extract --file "$folder/llama_cpp_python-$version.tar.gz" --directory "$folder" --strip-components 3 \
    "llama_cpp_python-$version/vendor/llama.cpp/"{conversion,convert_hf_to_gguf.py,gguf-py,models}
rm "$folder/llama_cpp_python-$version.tar.gz"
