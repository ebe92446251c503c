#!/usr/bin/env bash
# Generates the Python stubs of protos/ under the given folder (default: in place).
# Stubs refuse a runtime older than their generator, so an old generator lives in its own environment.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${1:-.}
tools=.tools/protoc

if [ ! -x "$tools/bin/protoc-gen-mypy" ]; then
    "${PYTHON:-python3}" -m venv "$tools"
    "$tools/bin/pip" install --quiet grpcio-tools==1.71.0 mypy-protobuf==3.6.0 protobuf==5.29.5
fi
PATH="$PWD/$tools/bin:$PATH" python -m grpc_tools.protoc -I protos \
    --python_out="$out" --mypy_out="quiet:$out" protos/draftwire/v1/*.proto
PATH="$PWD/$tools/bin:$PATH" python -m grpc_tools.protoc -I protos \
    --grpc_python_out="$out" --mypy_grpc_out="quiet:$out" protos/draftwire/v1/{drafter,verifier}.proto
