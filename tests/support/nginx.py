"""Starts nginx on free loopback ports."""

import re
import socket
import subprocess

from draftwire.inputs.address import Address
from draftwire_cli.pair import reserve_address
from support.servers import eventually, require_program


def start_nginx(servers, folder, text, **known):
    """Serve an http block. Return the address that stands for each of its ports; `known` gives some, as _8000."""
    addresses = {name.lstrip("_"): address for name, address in known.items()}
    text = re.sub(r"127\.0\.0\.1:(\d+)", lambda match: addresses.setdefault(match[1], reserve_address()), text)
    temporary = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {temporary}\n{text}\n}}")
    process = subprocess.Popen([require_program("nginx"), "-e", folder / "nginx.log", "-c", folder / "nginx.conf"])
    servers.callback(process.wait)
    servers.callback(process.kill)

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(Address.parse(addresses["8080"])) == 0

    eventually(is_listening)
    return addresses
