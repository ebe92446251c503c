import os
import threading
from types import SimpleNamespace

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("DRAFTWIRE_VERIFIER_WEIGHT_CACHE_BUDGET", "0")  # tests leave nothing in the user's cache

import hypothesis
import pytest
import torch
from huggingface_hub import constants

pytest.register_assert_rewrite("support")

from draftwire.runtime.weights.formats import StoredMatrix  # noqa: E402
from draftwire.sources.files import ModelFiles  # noqa: E402
from draftwire.sources.hub import repository  # noqa: E402
from support.families import write_with_head  # noqa: E402
from support.hub import Hub  # noqa: E402
from support.models import blur, decoder_of, edited_copy, write_model  # noqa: E402
from support.scripted import ScriptedDrafter  # noqa: E402
from support.servers import Servers  # noqa: E402

torch.set_num_threads(1)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _models(request):
    """Download a test's models first, so that a slow network cannot exhaust its wait for a service."""
    for marker in request.node.iter_markers("models"):
        for name in marker.args:
            ModelFiles.open(name).weight_files()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_draft(tiny, tmp_path_factory):
    return edited_copy(tiny, tmp_path_factory.mktemp("tiny") / "draft", blur)


@pytest.fixture(scope="session")
def headed(tmp_path_factory):
    """`tiny` with a random prediction head."""
    return write_with_head(tmp_path_factory.mktemp("headed"), "llama")


@pytest.fixture
def servers(tmp_path):
    with Servers(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("shared")) as started:
        yield started


@pytest.fixture(scope="session")
def plain(shared, tiny):
    """A verifier with no drafter and no prefix store: the source of every reference answer."""
    return shared.verifier(tiny, prefix_budget=0)


@pytest.fixture(scope="session")
def drafter(shared, tiny_draft):
    return shared.drafter(tiny_draft)


@pytest.fixture(scope="session")
def pair(shared, tiny, drafter):
    return shared.verifier(tiny, drafter, max_draft_tokens=8)


@pytest.fixture
def scripted(servers, tiny):
    """A scripted drafter, and a fresh verifier whose counters start at zero."""
    drafter = servers.add(ScriptedDrafter())
    return drafter, servers.verifier(tiny, drafter)


@pytest.fixture(scope="session")
def tiny_decoder(tiny):
    return decoder_of(tiny)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    served = Hub()
    monkeypatch.setattr(constants, "ENDPOINT", served.url)
    template = served.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    repository.cache_clear()
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
    yield served
    served.stop()
    for thread in threading.enumerate():
        if thread.name == "hub":  # an abandoned call that fails closes the connections that the next test would use
            thread.join(30)
    repository.cache_clear()


@pytest.fixture
def nan_weights_load(monkeypatch):
    """Lets a weight be NaN, which is the simplest way to have NaN arise in a pass."""
    monkeypatch.setattr(StoredMatrix, "is_finite", lambda matrix: True)
