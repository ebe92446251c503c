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
    kernels, late = json.loads(done.stdout).values()
    source = "".join(path.read_text() for path in (ROOT / "draftwire/runtime/backends/cuda").glob("*.py"))
    launched = re.findall(r"(?:linear|rowwise|sampling|attention|deltanet)\.(\w+)\[[^\n]*\]\(", source)
    assert {each["name"] for each in kernels} == set(launched)
    assert [each for each in kernels if each["shared"] > SHARED_BYTES] == []
    assert late == [], "these compiled again for a pass of another size"
    # At a width of 2 an mma instruction sums 16 neighbouring inputs. At any other, a tile would have its own order.
    assert {width for each in kernels if each["name"] == "linear" for width in each["k_widths"]} == {"2"}
    assert not any(each["narrow_loads"] for each in kernels if each["name"] == "attend"), "a page is read word by word"
