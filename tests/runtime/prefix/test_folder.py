"""The checkpoint folder under damage, faults and a budget. Both services use this code."""

import errno
import os
import shutil
import stat
import tempfile

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from draftwire import DraftwireError
from draftwire.provider import Checkpoint
from draftwire.runtime.prefix import file_format
from draftwire.runtime.prefix.disk_read import StateSource
from draftwire.runtime.prefix.disk_tier import DiskTier
from support.servers import eventually

LONG = [5 + i * 7 % 300 for i in range(400)]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def visit(servers, plain, tiny, folder):
    """A function that starts a verifier on the folder, sends a prompt, stops it, and returns the cached tokens."""

    def visit(tokens=LONG, salt="", **flags):
        verifier = servers.verifier(tiny, checkpoint_dir=folder, **flags)
        answer = verifier.client.generate(tokens, max_tokens=1, logprobs=2, cache_salt=salt)
        assert answer.logprobs == plain.client.generate(tokens, max_tokens=1, logprobs=2).logprobs
        verifier.wait_for_no_rows()
        verifier.stop()
        return answer.usage.cached_tokens

    return visit


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_a_second_turn_writes_only_what_is_new_for_its_owner_alone(visit, folder):
    assert visit(salt="a secret") == 0
    (first,) = folder.iterdir()
    assert (stat.S_IMODE(folder.stat().st_mode), stat.S_IMODE(first.stat().st_mode)) == (0o700, 0o600)
    assert b"secret" not in first.read_bytes()
    assert visit([*LONG, *LONG[:10]], "a secret") == 400
    (second,) = set(folder.iterdir()) - {first}
    assert load_file(second)["state.0.keys"].shape[-2] == 10
    assert [visit([*LONG, *LONG[:7], 6, 6], salt) for salt in ("a secret", "")] == [407, 0]


def rewritten(file, **metadata):
    with safe_open(file, "pt") as stored:
        metadata = stored.metadata() | metadata
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()}, file, metadata)


def with_a_later_dtype(file):
    rewritten(file, version="3")
    file.write_bytes(file.read_bytes().replace(b'"F16"', b'"Z16"'))


CORRUPT = {
    "torn": lambda file: file.write_bytes(file.read_bytes()[:-999]),
    "one flipped bit": lambda file: file.write_bytes((data := file.read_bytes())[:-1] + bytes([data[-1] ^ 1])),
}
UNKNOWN = {
    "empty": lambda file: file.write_bytes(b""),
    "foreign": lambda file: save_file({"weight": torch.ones(3)}, file),
    "a later version": lambda file: rewritten(file, version="3"),
    "a later dtype": with_a_later_dtype,
    "a FIFO": lambda file: (file.unlink(), os.mkfifo(file)),
    "a folder": lambda file: (file.unlink(), file.mkdir()),
}


@pytest.mark.parametrize("damage", [*CORRUPT, *UNKNOWN])
def test_a_bad_file_is_a_logged_miss_and_only_a_corrupt_one_is_deleted(visit, folder, caplog, damage):
    visit()
    (file,) = folder.iterdir()
    (CORRUPT | UNKNOWN)[damage](file)
    assert visit([*LONG[:300], 6]) == 0
    logged = f"deleted the corrupt checkpoint {file}" if damage in CORRUPT else f"ignoring the checkpoint {file}"
    assert (caplog.text.count(logged), file.exists()) == (1, damage in UNKNOWN)


@pytest.mark.parametrize("number", [errno.EACCES, errno.EMFILE, errno.EIO])
@pytest.mark.parametrize("step", ["_read_metadata", "load"])
def test_a_file_that_cannot_be_read_now_is_kept_for_later(visit, folder, monkeypatch, number, step):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    visit()
    with monkeypatch.context() as patched:
        patched.setattr(file_format, step, fail)
        assert visit([*LONG[:300], 6]) == 0
    assert visit() == 399


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_a_folder_that_cannot_be_written_is_still_read(visit, monkeypatch, caplog, number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    visit()
    monkeypatch.setattr(tempfile, "mkstemp", fail)
    assert [visit(LONG + LONG[:50]) for _ in range(2)] == [400, 400]
    assert os.strerror(number) in caplog.text


def test_a_removed_folder_comes_back_and_a_file_in_its_place_is_refused(servers, tiny, visit, folder):
    visit()
    verifier = servers.verifier(tiny, checkpoint_dir=folder)
    shutil.rmtree(folder)
    assert verifier.client.generate(LONG, max_tokens=1).usage.cached_tokens == 0
    file = eventually(lambda: next(folder.glob("*.safetensors"), None))
    with pytest.raises(DraftwireError, match="not a folder"):
        servers.verifier(tiny, checkpoint_dir=file)


def test_two_processes_keep_one_budget_and_a_prompt_loses_its_end_first(servers, tiny, visit, folder):
    visit()
    budget = size_of(folder) * 7 // 4
    (folder / "model.safetensors").touch()
    pair = [servers.verifier(tiny, checkpoint_dir=folder, checkpoint_budget=budget) for _ in range(2)]
    for verifier, salt in zip(pair, "ab", strict=True):
        verifier.client.generate(LONG, max_tokens=1, cache_salt=salt)
        verifier.wait_for_no_rows()
        verifier.stop()
    assert budget * 0.8 < size_of(folder) <= budget and (folder / "model.safetensors").exists()
    assert visit(salt="b") == 399 and 100 < visit(salt="a") < 300
    assert visit(LONG + LONG[:100], "c", checkpoint_budget=budget // 2) == 0
    assert size_of(folder) <= budget // 2 and 200 < visit(salt="c") < 350


def test_only_the_budget_bounds_the_number_of_files(folder):
    source = StateSource("tokens-v1:", None)
    folder.mkdir()
    for number in range(1100):
        header = file_format.Header(
            file_format.FileKey(source.namespace, "", "whole"), torch.tensor([number]).numpy(), 1
        )
        name, contents = file_format.encode(header, {})
        (folder / name).write_bytes(contents)
    tier = DiskTier(folder, 1 << 30, source, lambda: None)
    tier.put("", Checkpoint((2000, 1)))
    tier.close()
    assert len(list(folder.iterdir())) == 1101
    assert [tier.longest("", [token, 1]) for token in (0, 1099, 1100, 2000)] == [1, 1, 0, 2]
