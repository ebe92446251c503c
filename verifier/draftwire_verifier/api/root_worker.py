"""The worker that every other is forked from. This module imports little, so that it can be started first."""

import importlib

from draftwire_verifier.workers.child import WorkerContext
from draftwire_verifier.workers.handle import ForkServer, Worker


def _import_jobs(worker: WorkerContext) -> None:
    """Import the jobs and build pydantic's validators once, and not again in each fork."""
    from draftwire.request import StrictModel

    importlib.import_module("draftwire_verifier.api.jobs")
    kinds = StrictModel.__subclasses__()
    while kinds:
        kinds += (kind := kinds.pop()).__subclasses__()
        kind.model_rebuild()


root_server = ForkServer(Worker.spawn, _import_jobs)
"""Has the imports, and no model. A process needs only one, however many models it serves."""
