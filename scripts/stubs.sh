#!/usr/bin/env bash
# Generates the Python stubs of protos/. With --check it only fails if the committed ones differ.
# Stubs refuse a runtime older than their generator, so an old generator lives in its own environment.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=$PWD/.tools/protoc
if [ ! -x "$tools/bin/protoc-gen-mypy" ]; then
    "${PYTHON:-python3}" -m venv "$tools"
    "$tools/bin/pip" install --quiet grpcio-tools==1.71.0 mypy-protobuf==3.6.0 protobuf==5.29.5
fi
export PATH="$tools/bin:$PATH"

out=.
if [ "${1:-}" = --check ]; then
    out=$(mktemp -d)
    trap 'rm -r "$out"' EXIT
fi
python -m grpc_tools.protoc -I protos --python_out="$out" --mypy_out="quiet:$out" protos/draftwire/v1/*.proto
python -m grpc_tools.protoc -I protos --grpc_python_out="$out" --mypy_grpc_out="quiet:$out" \
    protos/draftwire/v1/{drafter,verifier}.proto
if [ "$out" != . ] && ! diff -r -x __init__.py -x __pycache__ "$out/draftwire/v1" draftwire/v1; then
    echo "The stubs are out of date: run make stubs." >&2
    exit 1
fi
