"""The same tests run on a GPU, or with TRITON_INTERPRET=1 on any machine. With neither, they are not collected."""

import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if INTERPRETED:
    collect_ignore = ["test_device.py"]
else:
    collect_ignore_glob = ["test_compiling.py"] if torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture(scope="session")
def new_ops():
    if INTERPRETED:
        from support.interpreter import InterpretedOps

        return InterpretedOps
    from draftwire.runtime.backends.devices import open_ops

    return lambda: open_ops("cuda", 1)


@pytest.fixture
def ops(new_ops):
    return new_ops()
