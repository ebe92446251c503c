"""Serves the verifier's gRPC and HTTP fronts."""

from collections.abc import Callable

from draftwire.serving.host import Host
from draftwire.serving.methods import add_methods
from draftwire.v1 import verifier_pb2
from draftwire_verifier.api.grpc_front import Servicer
from draftwire_verifier.api.http.front import create_app
from draftwire_verifier.api.models import ModelRegistry

SERVICE_NAME = verifier_pb2.DESCRIPTOR.services_by_name["VerifierService"].full_name


async def serve(host: Host[ModelRegistry], load: Callable[[], ModelRegistry]) -> None:
    """Bind the ports, and then load the service. Nothing here imports torch, so a port in use is reported at once."""
    methods = Servicer(host).methods()
    await host.run(SERVICE_NAME, lambda server: add_methods(server, SERVICE_NAME, methods), load, create_app(host))
