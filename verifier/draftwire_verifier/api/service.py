"""Serves the verifier's gRPC and HTTP fronts."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from draftwire.serving.host import Host
from draftwire.v1 import verifier_pb2, verifier_pb2_grpc
from draftwire_verifier.api.grpc_front import Servicer
from draftwire_verifier.api.http.front import create_app

if TYPE_CHECKING:
    from draftwire_verifier.api.verifier import Verifier

SERVICE_NAME = verifier_pb2.DESCRIPTOR.services_by_name["VerifierService"].full_name


async def serve(host: "Host[Verifier]", load: Callable[[], "Verifier"]) -> None:
    """Bind the ports, and then load the verifier. Nothing here imports torch, so a port in use is reported at once."""
    servicer: Any = Servicer(host)
    await host.run(
        SERVICE_NAME,
        lambda server: verifier_pb2_grpc.add_VerifierServiceServicer_to_server(servicer, server),
        load,
        create_app(host),
    )
