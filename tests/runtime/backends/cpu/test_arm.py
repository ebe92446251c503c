"""The kernels, cross-compiled for 64-bit Arm and run under qemu-user."""

import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from draftwire.runtime.backends.cpu import jobs
from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.weights.formats import StoredMatrix
from draftwire.runtime.weights.layouts import FP4_VALUES, IQ4_VALUES, LAYOUTS
from support.quantised import randn, random_stored
from support.servers import require_program

pytestmark = pytest.mark.slow

BASE, CALL_BYTES = 1 << 36, 4096
INPUTS, OUTPUTS, ROWS = 512, 70, (1, 2, 3, 4, 5, 13)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    sources, built = Path(jobs.__file__).with_name("csrc"), tmp_path_factory.mktemp("arm") / "run_calls"
    files = [file for file in sources.rglob("*.c") if file.name != "module.c"]
    flags = ["-std=gnu11", "-O2", "-ffp-contract=off", "-static", "-pthread", "-Wall", "-Werror", f"-I{sources}"]
    command = [require_program("aarch64-linux-gnu-gcc"), *flags, Path(__file__).with_name("run_calls.c"), *files, "-lm"]
    subprocess.run([*command, "-o", built], check=True)
    return built


def multiply_on_arm(program, cpu, level, file, stored, x):
    """Repacks there too. Returns the products of x's first rows, for each count in ROWS."""
    image = bytearray(CALL_BYTES)

    def place(data):
        start = len(image)
        image.extend(bytes(data) + bytes(-len(data) % 64))
        return BASE + start

    here, described = NativeOps(1).pack_uncompressed([stored]), 0
    if layout := LAYOUTS.get(stored.format.name):
        sizes = ("span", "minimums_at", "scales_at", "minimum_scales_at", "codes_at", "chunk_bytes")
        fields = asdict(layout) | {name: getattr(layout, name) for name in sizes}
        table = place([value % 256 for value in (FP4_VALUES if layout.fp4 else IQ4_VALUES)]) if layout.table else 0
        described = place(jobs.Layout(**fields | {"table": table}))
    number, size, source = jobs.FORMATS[stored.format.name], here.data.nbytes, stored.data.view(torch.uint8).numpy()
    shape = {"inputs": INPUTS, "outputs": OUTPUTS, "group_bytes": size // 2}
    weight = place(jobs.Weight(data=place(bytes(size)), format=number, layout=described, **shape))
    rows = {"rows": OUTPUTS, "row_bytes": source.shape[1], "first": 0, "inexact_flag": 0}
    calls = jobs.repack(source=place(source.tobytes()), format=number, weight=weight, **rows)
    rest = {"x": place(x.numpy().tobytes()), "bias": 0, "residual": 0, "expert_ids": 0, "experts": 1}
    rest["rows_per_input"] = 1
    outs = {count: place(bytes(4 * count * OUTPUTS)) for count in ROWS}
    calls += b"".join(jobs.linear(weight=weight, out=out, rows=n, stride=OUTPUTS, **rest) for n, out in outs.items())
    image[: len(calls)] = calls
    file.write_bytes(image)
    subprocess.run([require_program("qemu-aarch64"), "-cpu", cpu, program, level, file, str(len(calls))], check=True)
    after = bytearray(file.read_bytes())
    return [
        torch.frombuffer(after, dtype=torch.float32, count=count * OUTPUTS, offset=out - BASE).view(count, -1)
        for count, out in outs.items()
    ]


@pytest.mark.parametrize(("cpu", "level"), [("neoverse-n1", "neon-dot"), ("cortex-a53", "portable")])
@pytest.mark.parametrize("name", [*LAYOUTS, "float16", "bfloat16", "float32"])
def test_arm_gives_the_bits_of_this_cpu(program, tmp_path, cpu, level, name):
    floats = name not in LAYOUTS and StoredMatrix.of(randn(0, OUTPUTS, INPUTS).to(getattr(torch, name)))
    stored, x, ops = floats or random_stored(name, OUTPUTS, INPUTS), randn(1, max(ROWS), INPUTS), NativeOps(1)
    expected = ops.linear(x, ops.pack_uncompressed([stored]))
    for result in multiply_on_arm(program, cpu, level, tmp_path / "image", stored, x):
        assert torch.equal(result, expected[: len(result)])
