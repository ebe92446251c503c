"""All of the compose stack that can be checked without a Docker engine."""

import json
import math
import os
import re
import shutil
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trustme

from draftwire import TLS, Client, DraftwireError
from draftwire_cli.pair import reserve_address
from support.servers import ROOT, eventually, one_line_error, require_program, run_draftwire

DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/draftwire.json").read_text())
KEYS = "alice alice-token\nbob bob-token\nprometheus metrics-token metrics-only\n"


def render(folder, settings="", *files, **shell):
    """Return the configuration that Compose makes of a copy of the stack with this .env."""
    shutil.copy(ROOT / "compose.yaml", folder)
    shutil.copytree(ROOT / "deploy", folder / "deploy", dirs_exist_ok=True)
    if settings:
        (folder / ".env").write_text(settings)
    command = [require_program("docker-compose"), "-f", "compose.yaml", *files, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=folder, env={"PATH": os.environ["PATH"], **shell}))


@pytest.mark.parametrize("override", [[], ["-f", "deploy/compose.gpu.yaml"]])
def test_compose_accepts_the_stack_and_it_publishes_only_on_loopback(tmp_path, override):
    shell = {"TARGET_MODEL": "a/target", "DRAFT_MODEL": "a/draft", "HF_TOKEN": "hf_x", "DRAFTWIRE_VERIFIER_TOKEN": "t"}
    stack = render(tmp_path, "", *override, **shell)
    services = stack["services"]
    verifier, drafter = services["verifier"], services["drafter"]
    assert verifier["environment"]["DRAFTWIRE_VERIFIER_MODEL"] == "a/target"
    assert verifier["environment"]["DRAFTWIRE_VERIFIER_TOKEN"] == "t"
    assert "{credentials: 't'}" in stack["configs"]["prometheus"]["content"]
    assert drafter["environment"]["DRAFTWIRE_DRAFTER_MODEL"] == "a/draft"
    assert verifier["environment"].get("DRAFTWIRE_VERIFIER_DEVICE") == ("cuda" if override else None)
    assert drafter["environment"].get("DRAFTWIRE_DRAFTER_DEVICE") == ("cuda:last" if override else None)
    assert verifier["environment"]["HF_TOKEN"] == drafter["environment"]["HF_TOKEN"] == "hf_x"
    assert "build" in verifier and "build" not in drafter and drafter["image"] == verifier["image"]
    assert "ports" not in drafter
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    drain_seconds = int(verifier["environment"]["DRAFTWIRE_VERIFIER_DRAIN_SECONDS"])
    assert int(verifier["stop_grace_period"].rstrip("s")) > drain_seconds
    assert all(re.search(r":v?\d+\.\d+\.\d+", each["image"]) and each["healthcheck"] for each in services.values())


@pytest.mark.parametrize(
    ("line", "problem"),
    [("DRAFTWIRE_VERIFIER_TOKEN=", "is set but empty"), ("DRAFTWIRE_VERIFIER_API_KEY=x", "DRAFTWIRE_VERIFIER_TOKEN?")],
)
def test_a_mistake_in_the_settings_reaches_the_verifier_and_stops_it(tmp_path, line, problem):
    variables = render(tmp_path, f"{line}\nDRAFTWIRE_VERIFIER_LOG_FORMAT=text\n")["services"]["verifier"]["environment"]
    given = {name: value for name, value in variables.items() if value is not None and "LISTEN" not in name}
    assert problem in one_line_error(run_draftwire("verifier", environment=given))


def test_the_alerts_fire_when_they_should():
    subprocess.run([require_program("promtool"), "test", "rules", ROOT / "tests/deploy/alerts.yml"], check=True)


class Stack:
    """Runs a rendered stack as processes. Loopback ports stand in for its network, and folders for its mounts."""

    def __init__(self, servers, folder, config):
        self._folder, self._addresses = folder, {}
        self.services = {}
        for name in ("verifier", "drafter"):
            service = config["services"][name]
            variables = {
                key: self._local(value, service) for key, value in service["environment"].items() if value is not None
            }
            self.services[name] = servers.command(service["command"], variables)
        for name, process in self.services.items():
            process.wait()
            service = config["services"][name]
            check = [self._local(word, service) for word in service["healthcheck"]["test"][2:]]
            assert run_draftwire(*check).stdout == "SERVING\n"
        text = self._local(config["configs"]["prometheus"]["content"], config["services"]["prometheus"])
        (folder / "prometheus.yml").write_text(re.sub(r"interval: \d+s", "interval: 250ms", text))
        self._prometheus = reserve_address()
        flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/tsdb"]
        scraper = subprocess.Popen([require_program("prometheus"), *flags, f"--web.listen-address={self._prometheus}"])
        servers.callback(scraper.wait)
        servers.callback(scraper.kill)

    def _local(self, text, service):
        hosts = r"(?:0\.0\.0\.0|127\.0\.0\.1|drafter|verifier):(\d+)"
        text = re.sub(hosts, lambda match: self._addresses.setdefault(match[1], reserve_address()), text)
        for mount in service["volumes"]:
            text = re.sub(rf"(?<![\w/]){mount['target']}", str(self._folder / mount["source"]), text)
        return text

    def api(self, path, **parameters):
        try:
            response = self.services["verifier"].http.get(f"http://{self._prometheus}/api/v1/{path}", params=parameters)
        except httpx.TransportError:
            return None
        return response.json()["data"] if response.is_success else None

    def query(self, query):
        results = (self.api("query", query=query) or {"result": []})["result"]
        return [each["metric"] for each in results if math.isfinite(float(each["value"][1]))]

    def assert_healthy(self):
        eventually(lambda: len(self.query("up == 1")) == 2)
        rules = eventually(lambda: self.api("rules")["groups"])[0]["rules"]
        assert len(rules) == 9
        eventually(
            lambda: {(r["health"], r["state"]) for r in self.api("rules")["groups"][0]["rules"]} == {("ok", "inactive")}
        )


@pytest.mark.slow
def test_the_default_stack_starts_and_every_dashboard_query_has_data(servers, tiny, tiny_draft, tmp_path):
    # Drafting does not pay on a model this small, so it has to be asked for.
    settings = f"TARGET_MODEL={tiny}\nDRAFT_MODEL={tiny_draft}\nDRAFTWIRE_VERIFIER_FIXED_DEPTH=1\n"
    settings += "DRAFTWIRE_VERIFIER_DRAFT_TIMEOUT=5\n"
    stack = Stack(servers, tmp_path, render(tmp_path, settings))
    verifier = stack.services["verifier"].wait_for_drafters()
    stack.assert_healthy()
    targets = (target for panel in DASHBOARD["panels"] for target in panel.get("targets", []))
    queries = {target["expr"].replace("$__rate_interval", "1m") for target in targets}
    queries |= set(re.findall(r"draftwire_\w+", (ROOT / "deploy/prometheus/alerts.yml").read_text()))
    assert len(queries) > 30

    def ask(cap):
        return verifier.client.generate("Traffic.", max_tokens=40, max_draft_tokens=cap)

    def all_answered():
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(ask, [0, 4]))
        queries.difference_update([query for query in queries if stack.query(query)])
        print(sorted(queries)[:3])
        return not queries

    eventually(all_answered, 60)
    assert list((tmp_path / "checkpoints").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("is_mutual", [False, True])
def test_a_teams_stack_with_keys_and_tls_is_healthy_and_shows_use_by_name(
    servers, tiny, tiny_draft, tmp_path, is_mutual
):
    shutil.copytree(tiny, tmp_path / "models/target")
    shutil.copytree(tiny_draft, tmp_path / "models/draft")
    secrets, authority = tmp_path / "secrets", trustme.CA()
    secrets.mkdir()
    (secrets / "keys").write_text(KEYS)
    authority.cert_pem.write_to_path(secrets / "clients-ca.pem")
    for cert, key, name in (("cert", "key", "localhost"), ("prometheus", "prometheus-key", "prometheus")):
        leaf = authority.issue_cert(name)
        leaf.cert_chain_pems[0].write_to_path(secrets / f"{cert}.pem")
        leaf.private_key_pem.write_to_path(secrets / f"{key}.pem")
    documented = dict(re.findall(r"^#(\w+)=(.*)", (ROOT / ".env.example").read_text(), re.MULTILINE))
    documented |= {"TARGET_MODEL": "/models/target", "DRAFT_MODEL": "/models/draft", "METRICS_TOKEN": "metrics-token"}
    unwanted = ("HF_TOKEN",) if is_mutual else ("HF_TOKEN", "DRAFTWIRE_VERIFIER_TLS_CLIENT_CA", "METRICS_TLS")
    settings = "".join(f"{name}={value}\r\n" for name, value in documented.items() if not name.startswith(unwanted))
    stack = Stack(servers, tmp_path, render(tmp_path, settings + "DRAFTWIRE_VERIFIER_FIXED_DEPTH=1"))

    ports = {
        kind: address.replace("127.0.0.1", "localhost")
        for kind, address in stack.services["verifier"].addresses.items()
        if kind in ("grpc", "http")
    }
    tls = TLS(secrets / "clients-ca.pem", secrets / "prometheus.pem", secrets / "prometheus-key.pem")
    with Client(ports["grpc"], token="alice-token", tls=tls) as alice:
        eventually(lambda: alice.info().drafters)
        stack.assert_healthy()
        eventually(lambda: alice.generate("Hello.", max_tokens=20, ignore_eos=True).speculation.accepted)
    with Client(ports["grpc"], token="metrics-token", tls=tls) as client, pytest.raises(DraftwireError, match="only"):
        client.generate("Hello.")
    context = ssl.create_default_context(cafile=tls.ca)
    context.load_cert_chain(tls.cert, tls.key)
    with httpx.Client(verify=context, trust_env=False, headers={"x-api-key": "bob-token"}) as bob:
        body = {"model": "claude-x", "messages": [{"role": "user", "content": "Hello."}], "max_tokens": 5}
        assert bob.post(f"https://{ports['http']}/v1/messages", json=body).status_code == 200
    used = 'increase(draftwire_caller_tokens_total{kind="completion"}[1m]) > 0'
    eventually(lambda: sorted(each["caller"] for each in stack.query(used)) == ["alice", "bob"])
    stack.assert_healthy()
    (effective,) = (each for each in stack.services["verifier"].log_records() if each["message"] == "settings")
    assert (effective["kv_budget"], effective["drain_seconds"]) == ("8GiB", 120)


def test_the_metrics_page_lists_every_metric(pair, drafter):
    served = {
        re.sub(r"_(bucket|sum|count)$", "", s.name) for server in (pair, drafter) for s in server.metric_samples()
    }
    served = {name for name in served if name.startswith("draftwire_") and not name.endswith("_created")}
    tables = re.findall(r"^\| Name \|.*\n((?:\|.*\n)+)", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)
    first_cells = "".join(row.split("|")[1] for row in "".join(tables).splitlines())
    assert served == {f"draftwire_{name}" for name in re.findall(r"`(\w+)`", first_cells)}
