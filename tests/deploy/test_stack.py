"""All of the compose stack that can be checked without a Docker engine."""

import json
import math
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import yaml

from draftwire_cli.pair import reserve_address
from support.servers import ROOT, eventually, require_program, run_draftwire

COMPOSE = yaml.safe_load((ROOT / "compose.yaml").read_text())
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/draftwire.json").read_text())


def test_compose_accepts_the_stack_and_it_publishes_only_on_loopback(monkeypatch):
    monkeypatch.setenv("TARGET_MODEL", "some/target")
    monkeypatch.setenv("DRAFT_MODEL", "some/draft")
    monkeypatch.setenv("HF_TOKEN", "hf_example")
    for override in ([], ["-f", "deploy/compose.gpu.yaml"]):
        command = [require_program("docker-compose"), "-f", "compose.yaml", *override, "config", "--format", "json"]
        services = json.loads(subprocess.check_output(command, cwd=ROOT))["services"]
        verifier, drafter = services["verifier"], services["drafter"]
        assert verifier["environment"]["DRAFTWIRE_VERIFIER_MODEL"] == "some/target"
        assert drafter["environment"]["DRAFTWIRE_DRAFTER_MODEL"] == "some/draft"
        assert verifier["environment"].get("DRAFTWIRE_VERIFIER_DEVICE") == ("cuda" if override else None)
        assert drafter["environment"].get("DRAFTWIRE_DRAFTER_DEVICE") == ("cuda:last" if override else None)
        assert verifier["environment"]["HF_TOKEN"] == drafter["environment"]["HF_TOKEN"] == "hf_example"
        assert "build" in verifier and "build" not in drafter and drafter["image"] == verifier["image"]
        assert "ports" not in drafter
        assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
        assert int(verifier["stop_grace_period"].rstrip("s")) > int(
            verifier["environment"]["DRAFTWIRE_VERIFIER_DRAIN_SECONDS"]
        )
        assert all(
            re.search(r":v?\d+\.\d+\.\d+", service["image"]) and service["healthcheck"] for service in services.values()
        )


def test_promtool_accepts_the_config_and_the_alerts_fire_when_they_should():
    subprocess.run(
        [require_program("promtool"), "check", "config", ROOT / "deploy/prometheus/prometheus.yml"], check=True
    )
    subprocess.run([require_program("promtool"), "test", "rules", ROOT / "tests/deploy/alerts.yml"], check=True)


def test_the_services_start_as_composed_and_every_dashboard_query_has_data(servers, tiny, tiny_draft, tmp_path):
    prometheus, addresses = require_program("prometheus"), {}

    def local(text):
        """Stands in for the container network, its volumes and the two model variables."""
        text = re.sub(
            r"(?:0\.0\.0\.0|127\.0\.0\.1|drafter|verifier):(\d+)",
            lambda m: addresses.setdefault(m[1], reserve_address()),
            text,
        )
        text = re.sub(r"\$\{(\w+):-.*\}", lambda m: {"TARGET_MODEL": tiny, "DRAFT_MODEL": tiny_draft}[m[1]], text)
        return re.sub("^/data", str(tmp_path), text)

    started = {}
    for name in ("verifier", "drafter"):
        service = COMPOSE["services"][name]
        environment = {key: local(value) for key, value in service["environment"].items() if value}
        # Drafting does not pay on a model this small, so it has to be asked for.
        started[name] = servers.command(service["command"], environment | {"DRAFTWIRE_VERIFIER_FIXED_DEPTH": "1"})
    for name, process in started.items():
        process.wait()
        assert run_draftwire(*map(local, COMPOSE["services"][name]["healthcheck"]["test"][2:])).stdout == "SERVING\n"
    verifier = started["verifier"].wait_for_drafters()

    config = local((ROOT / "deploy/prometheus/prometheus.yml").read_text()).replace(" 5s", " 250ms")
    (tmp_path / "prometheus.yml").write_text(config.replace("alerts.yml", str(ROOT / "deploy/prometheus/alerts.yml")))
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/tsdb"]
    scraper = subprocess.Popen([prometheus, *flags, f"--web.listen-address={local('0.0.0.0:9090')}"])
    servers.callback(scraper.wait)
    servers.callback(scraper.kill)

    def has_data(query):
        try:
            response = verifier.http.get(f"http://{addresses['9090']}/api/v1/query", params={"query": query})
        except httpx.TransportError:
            return False
        return response.is_success and any(
            math.isfinite(float(each["value"][1])) for each in response.json()["data"]["result"]
        )

    queries = {
        target["expr"].replace("$__rate_interval", "1m")
        for panel in DASHBOARD["panels"]
        for target in panel.get("targets", [])
    }
    queries |= set(re.findall(r"draftwire_\w+", (ROOT / "deploy/prometheus/alerts.yml").read_text()))
    assert len(queries) > 30

    def all_answered():
        with ThreadPoolExecutor(2) as pool:
            list(
                pool.map(lambda cap: verifier.client.generate("Traffic.", max_tokens=40, max_draft_tokens=cap), [0, 4])
            )
        queries.difference_update([query for query in queries if has_data(query)])
        print(sorted(queries)[:3])
        return not queries

    eventually(all_answered, 60)
    assert list((tmp_path / "checkpoints").iterdir())


def test_the_metrics_page_lists_every_metric(pair, drafter):
    served = {
        re.sub(r"_(bucket|sum|count)$", "", s.name) for server in (pair, drafter) for s in server.metric_samples()
    }
    served = {name for name in served if name.startswith("draftwire_") and not name.endswith("_created")}
    assert served == set(re.findall(r"^\| `(draftwire_\w+)", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE))
