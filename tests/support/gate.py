"""Gates that stop a verifier's forward passes, so that a test can interrupt a request that is certainly unfinished."""

import math
import threading

from draftwire.runtime.backends.cpu.ops import NativeOps
from support.scripted import ScriptedDrafter

TIMEOUT_SECONDS = 60


class GatedOps(NativeOps):
    """CPU ops that run only as many forward passes as the test allows. The gate starts open, for the warm-up.

    Pass them to `decoder_of`, and that decoder to `servers.verifier`.
    """

    def __init__(self):
        super().__init__(1)
        self._changed = threading.Condition()
        self._passes_left = math.inf
        self._is_blocked = False

    def allow(self, passes):
        """Let this many more passes start, and block the one after them."""
        with self._changed:
            self._passes_left = passes
            self._is_blocked = False
            self._changed.notify_all()

    def open(self):
        """Let every pass run."""
        self.allow(math.inf)

    def wait_until_blocked(self):
        """Return once the allowed passes have ended and another waits at the gate."""
        with self._changed:
            assert self._changed.wait_for(lambda: self._is_blocked, TIMEOUT_SECONDS), "no pass reached the gate"

    def begin(self, *arguments):
        with self._changed:
            while self._passes_left <= 0:
                self._is_blocked = True
                self._changed.notify_all()
                assert self._changed.wait(TIMEOUT_SECONDS), "the test never opened the gate"
            self._passes_left -= 1
        return super().begin(*arguments)


class GatedDrafter(ScriptedDrafter):
    """Holds a verifier in another process after each answer's first token, by not answering until `open` is called.

    Start that verifier with `flags`, which make it wait for every draft.
    """

    def __init__(self):
        opened = threading.Event()
        super().__init__(lambda tokens, depth: opened.wait(TIMEOUT_SECONDS) and [5])
        self.open, self.close = opened.set, opened.clear
        self.flags = ["--drafter", self.address, "--draft-timeout", "inf", "--fixed-depth", "--no-lookahead"]
