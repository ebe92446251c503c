"""All of the Kubernetes manifests that can be checked without a cluster."""

import re

import kubernetes_validate
import pytest
import yaml

from draftwire_cli.pair import reserve_address
from support.servers import ROOT, run_draftwire

FOLDER = ROOT / "deploy/kubernetes"
RESOURCES = [
    resource
    for name in yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
    for resource in yaml.safe_load_all((FOLDER / name).read_text())
]
PODS = {each["metadata"]["name"]: each["spec"]["template"] for each in RESOURCES if each["kind"] == "Deployment"}


@pytest.mark.parametrize("version", ["1.33", "1.36"])
def test_the_manifests_fit_the_schema_of_the_api(version):
    assert [each["kind"] for each in RESOURCES] == ["Deployment", "Service", "NetworkPolicy", "Deployment", "Service"]
    for resource in RESOURCES:
        kubernetes_validate.validate(resource, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(RESOURCES[1] | {"spec": {"clusterIp": "None"}}, version, strict=True)


def test_the_pods_start_as_declared_and_answer_their_probes_and_scrapes(servers, tiny, tiny_draft, tmp_path):
    (headless,) = (each for each in RESOURCES if each["spec"].get("clusterIP") == "None")
    assert headless["spec"]["selector"] == PODS["draftwire-drafter"]["metadata"]["labels"]
    addresses, started = {}, {}

    def local(text):
        hosts = rf"(?:0\.0\.0\.0|{headless['metadata']['name']}):(\d+)"
        text = re.sub(hosts, lambda m: addresses.setdefault(m[1], reserve_address()), text)
        return re.sub(".*135M.*", tiny_draft, re.sub(r".*1\.7B.*", tiny, text)).replace("/data", str(tmp_path))

    for name, pod in PODS.items():
        (container,) = pod["spec"]["containers"]
        started[name] = servers.command(container["args"], {e["name"]: local(e["value"]) for e in container["env"]})
    for name, pod in PODS.items():
        (container,), service = pod["spec"]["containers"], started[name].wait()
        (port,) = {container[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")}
        assert run_draftwire("health", addresses[str(port)]).stdout == "SERVING\n"
        assert addresses[pod["metadata"]["annotations"]["prometheus.io/port"]] == service.addresses["metrics"]
    started["draftwire-verifier"].wait_for_drafters()

    spec = PODS["draftwire-verifier"]["spec"]
    (settings,) = (record for record in started["draftwire-verifier"].log_records() if record["message"] == "settings")
    assert spec["terminationGracePeriodSeconds"] > settings["drain_delay"] + settings["drain_seconds"]
