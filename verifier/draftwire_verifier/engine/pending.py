"""The commands that the gRPC front hands to a Verify stream's rows."""

from collections.abc import Callable
from typing import NamedTuple

from draftwire.errors import DraftwireError
from draftwire.verify import Command, Reply


class PendingCommand(NamedTuple):
    """A command, or why it could not be read, and where its reply goes."""

    row: int
    tag: int
    command: Command | DraftwireError
    reply: Callable[[Reply], None]
