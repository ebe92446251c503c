"""Repacked weights on disk: they give the same bits, and no stale or partial file is trusted."""

import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from draftwire.runtime import weight_cache
from draftwire.runtime.backends.cpu.packing import Packer
from draftwire.runtime.models.model import RowInput
from draftwire.sources.files import ModelFiles
from draftwire_cli.main import app
from draftwire_cli.services.build import load_target
from draftwire_cli.services.config import VerifierConfig
from support.gguf_files import BLOCKY, write_gguf
from support.models import write_model


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = [write_model(tmp_path_factory.mktemp("model"), seed=seed, **BLOCKY) for seed in (0, 1)]
    return [Path(write_gguf(folder, Path(folder, "model.gguf"), "Q4_0")) for folder in folders]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Return a function that loads a model, and returns its logits and whether anything was repacked."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(weight_cache, "_MIN_BYTES", 1)
    monkeypatch.setattr(weight_cache, "_FREE_DISK_SHARE", 0)
    repacked, repack = [], Packer._repack
    monkeypatch.setattr(Packer, "_repack", lambda *arguments: repacked.append(repack(*arguments)))

    def load(file, budget="1GiB", **flags):
        repacked.clear()
        config = VerifierConfig(model=str(file), threads=1, weight_cache_budget=str(budget), **flags)
        model = load_target(ModelFiles.open(file), config)
        return model.extend([RowInput(model.new_cache(), [5, 6, 7], 3)]).tolist(), bool(repacked)

    return load


def test_a_second_start_repacks_nothing_and_has_the_same_bits(start, sources):
    logits, _ = start(sources[0], budget=0)
    assert not weight_cache.cached_files()
    assert [start(sources[0]) for _ in range(2)] == [(logits, True), (logits, False)]
    assert "Repacked copies" in CliRunner().invoke(app, ["models"]).output
    CliRunner().invoke(app, ["models", "--clear-cache"])
    assert not weight_cache.cached_files()


def test_a_changed_model_is_repacked_though_its_size_and_time_are_the_same(start, sources, tmp_path):
    file = Path(shutil.copy(sources[0], tmp_path))
    start(file)
    before = file.stat()
    data = bytearray(file.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 18] = bytes(18)
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start(file) == start(file, budget=0) and len(weight_cache.cached_files()) == 1


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:999], lambda data: data[64:], lambda _: b""]
)
def test_a_partial_file_is_replaced(start, sources, damage):
    logits, _ = start(sources[0])
    (file,) = weight_cache.cached_files()
    whole = file.read_bytes()
    file.unlink()
    file.write_bytes(damage(whole))
    assert [start(sources[0]) for _ in range(2)] == [(logits, True), (logits, False)]


def test_the_budget_holds_and_abandoned_files_go(start, sources):
    start(sources[0])
    (first,) = weight_cache.cached_files()
    (abandoned := first.with_suffix(".unfinished")).touch()
    os.utime(abandoned, (0, 0))
    start(sources[1], budget=first.stat().st_size * 3 // 2)
    assert len(weight_cache.cached_files()) == 1 and not start(sources[1])[1]


def test_a_folder_that_cannot_be_made_costs_only_the_cache(start, sources, tmp_path):
    (tmp_path / "cache").touch()
    assert start(sources[0]) == start(sources[0], budget=0)
