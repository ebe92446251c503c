"""The trial that a GPU gets at start-up, with the CPU kernels on trial in its place."""

import pytest

from draftwire import DraftwireError
from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.backends.devices import device_identity, open_ops
from support.families import native_family
from support.models import decoder_of


class Unproven(NativeOps):
    """Its products are off by a bit in a pass of so many positions."""

    exact, needs_invariance_check = False, True

    def __init__(self, faulty=None):
        super().__init__(1)
        self._faulty = faulty

    def replayable(self, stack):
        return stack

    def linear(self, x, matrix, residual=None):
        return super().linear(x, matrix, residual) * (1 + 2**-23 * (len(x) == self._faulty))


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4"])
def test_invariant_arithmetic_is_found_exact(tmp_path, name):
    assert decoder_of(native_family(name, tmp_path), Unproven()).exact


@pytest.mark.parametrize("positions", [5, 6, 40, 151])
def test_logits_that_depend_on_the_batch_are_detected(tiny, caplog, positions):
    assert not decoder_of(tiny, Unproven(positions)).exact and "depend on the batch" in caplog.text


def test_a_head_warms_up_before_it_serves(servers, headed):
    client = servers.verifier(headed, plan={"mode": "embedded"}, decoder=decoder_of(headed, Unproven())).client
    assert client.info().exact and client.generate([5, 6], max_tokens=9, ignore_eos=True).speculation.drafted


def test_a_device_that_cannot_serve_is_refused_at_start_up():
    with pytest.raises(DraftwireError, match="cannot use the device 'mps'"):
        open_ops("mps")
    assert device_identity("cpu") == "cpu"
