"""The kernels compile for real GPUs, on a machine with none."""

import json
import os
import re
import subprocess
import sys

import pytest

from support.servers import ROOT

SHARED_BYTES = 99 << 10  # for one program on sm_86 and sm_89. An A100 has 163 KiB, and an H100 227


@pytest.mark.timeout(900)
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_once_and_fits_shared_memory(capability):
    command = [sys.executable, "-m", "support.ahead_of_time", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    source = "".join(path.read_text() for path in (ROOT / "draftwire/runtime/backends/cuda").glob("*.py"))
    assert {name for name, _ in report["shared"]} == set(
        re.findall(r"(?:linear|rowwise|sampling|attention|deltanet)\.(\w+)\[[^\n]*\]\(", source)
    )
    assert [each for each in report["shared"] if each[1] > (227 << 10 if capability == 90 else SHARED_BYTES)] == []
    assert report["late"] == [], "these compiled again for a pass of another size"
