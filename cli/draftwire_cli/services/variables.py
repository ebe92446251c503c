"""Checks the DRAFTWIRE_* variables, so that a mistyped or empty one cannot leave a service open."""

import difflib
import logging
import re
from collections.abc import Iterable, Mapping

from draftwire.errors import DraftwireError
from draftwire_cli import options
from draftwire_cli.other_servers import OTHER_SERVERS_NAMES
from draftwire_cli.services.config import DrafterConfig, VerifierConfig

log = logging.getLogger(__name__)

PAIR_TOKEN = "DRAFTWIRE_DRAFTER_PAIR_TOKEN"  # which only `serve` sets
_OTHERS = ("TOKEN", "CPU_LEVEL", "VERIFIER_TOKEN", "VERIFIER_DRAFTER_TOKEN", "DRAFTER_TOKEN")
_PROTECTIONS = ("TOKEN", "TOKEN_FILE", "TLS_CERT", "TLS_KEY", "TLS_CLIENT_CA")
_KUBERNETES_SERVICE = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_\w+)=.*|.*_PORT=(tcp|udp|sctp)://.*")


def _known_variables() -> set[str]:
    flags = {"VERIFIER": options.flags_of(VerifierConfig), "DRAFTER": options.flags_of(DrafterConfig)}
    names = [f"{service}_{name.upper()}" for service, own in flags.items() for name in own]
    return {PAIR_TOKEN, *(f"DRAFTWIRE_{name}" for name in (*names, *_OTHERS))}


def _likely_meaning(variable: str, known: set[str]) -> str:
    service = "DRAFTWIRE_DRAFTER_" if variable.startswith("DRAFTWIRE_DRAFTER_") else "DRAFTWIRE_VERIFIER_"
    setting = variable.removeprefix(service).removeprefix("DRAFTWIRE_").lower()
    ours = "token" if setting == "api_key" else OTHER_SERVERS_NAMES.get(setting, setting)
    settings = [name.removeprefix(service).lower() for name in known if name.startswith(service)]
    near = difflib.get_close_matches(ours, settings, 1)
    return f"did you mean {service}{near[0].upper()}?" if near else "--help lists the settings"


def check_variables(environment: Mapping[str, str], services: Iterable[str]) -> None:
    """Refuse an unknown variable of these services, or an empty one that would protect them. Warn of other unknowns."""
    own = tuple(f"DRAFTWIRE_{service.upper()}_" for service in services)
    known, problems = _known_variables(), []
    for name, value in sorted(environment.items()):
        if not name.startswith("DRAFTWIRE_") or name.startswith("DRAFTWIRE_VLLM_"):
            continue
        if not value.strip() and any(name == prefix + each for prefix in own for each in _PROTECTIONS):
            problems.append(f"{name} is set but empty; give it a value, or unset it to serve without that protection")
        elif name not in known and not _KUBERNETES_SERVICE.fullmatch(f"{name}={value}"):
            unknown = f"{name} is not a setting; {_likely_meaning(name, known)}"
            if name.startswith(own):
                problems.append(unknown)
            elif "DRAFTWIRE_VERIFIER_" in own and not name.startswith("DRAFTWIRE_DRAFTER_"):
                log.warning(unknown)
    if problems:
        raise DraftwireError("; ".join(problems))
