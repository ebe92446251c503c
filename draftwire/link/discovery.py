"""Resolves a drafter's name to its replicas."""

import socket
from dataclasses import replace

from draftwire.channels import Endpoint
from draftwire.inputs.address import Address


def replicas(endpoint: Endpoint) -> list[Endpoint]:
    """Return one endpoint for each address that the name has now. Raise OSError if it has none."""
    host, port = Address.parse(endpoint.address)
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    # A replica with both kinds of address is still one replica.
    hosts = {str(entry[4][0]) for entry in [entry for entry in found if entry[0] == socket.AF_INET] or found}
    if host == "localhost" or hosts == {host}:
        return [endpoint]
    named = (("grpc.default_authority", endpoint.address), ("grpc.ssl_target_name_override", host))  # for TLS
    return [
        replace(endpoint, address=str(Address(each, port)), options=(*endpoint.options, *named))
        for each in sorted(hosts)
    ]
