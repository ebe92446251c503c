"""Ops that make a tiny model's pass as slow as a real one's, or do something worse."""

import time

from draftwire.runtime.backends.cpu.ops import NativeOps


class Paced(NativeOps):
    def __init__(self, seconds=0.0):
        super().__init__(1)
        self.before_pass = lambda: time.sleep(seconds)

    def begin(self, *arguments):
        self.before_pass()
        return super().begin(*arguments)
