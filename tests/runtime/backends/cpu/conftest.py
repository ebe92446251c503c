import pytest

from draftwire.runtime.backends.cpu import _kernels
from draftwire.runtime.backends.cpu.ops import NativeOps


@pytest.fixture(scope="module", params=_kernels.levels())
def ops(request):
    return NativeOps(3, request.param)
