"""Downloads from the Hugging Face Hub. A process reads each repository at one commit, even if its branch moves."""

import contextlib
import functools
import glob
import json
import logging
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from draftwire import progress
from draftwire.errors import Code, DraftwireError, first_line
from draftwire.sources.gguf.header import copy_header
from draftwire.sources.hub_calls import RETRIED_STATUSES, http_error, with_deadline, with_retries

log = logging.getLogger(__name__)

CACHED_DEADLINE_SECONDS = 5.0
DEADLINE_SECONDS = 60.0
_MAX_SAFETENSORS_HEADER_BYTES = 100_000_000  # as in the safetensors library
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin")


def _byte_counter(advance: Callable[[float], None]) -> type[tqdm]:
    """Return a class of bars for the Hub client that draws nothing, and passes on the bytes that are written."""

    class Counter(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self._counts_bytes = kwargs.get("unit") == "B" and not str(kwargs.get("name")).endswith("transfer")
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if self._counts_bytes and n:
                advance(n)

    return Counter


class Listing(NamedTuple):
    """The files of a repository at one commit."""

    commit: str
    sizes: dict[str, int]
    is_complete: bool = True  # otherwise it has only the files that are in the cache


class Repository:
    def __init__(self, name: str) -> None:
        self._name = name
        self._id, _, revision = name.partition("@")
        self._revision = revision or "main"
        self._cache = Path(hub.constants.HF_HUB_CACHE, f"models--{self._id.replace('/', '--')}")
        self._ref = self._cache / "refs" / self._revision  # names the commit that is used without the Hub
        self._unreachable: Exception | None = None  # why the Hub gave no answer at all

    @functools.cached_property
    def listing(self) -> Listing:
        """The Hub's listing. If the repository is in the cache, the Hub has one short try before that is used."""
        with self._translate_errors():
            hub.utils.validate_repo_id(self._id)  # type: ignore[attr-defined]
            if (cached := self._cached_listing()) is None:
                return with_retries(lambda: with_deadline(DEADLINE_SECONDS, self._ask_for_listing))
            try:
                return with_deadline(CACHED_DEADLINE_SECONDS, self._ask_for_listing)
            except Exception as error:
                if not isinstance(error, OfflineModeIsEnabled):
                    log.warning("using the cached %s, since the Hub failed: %s", self._id, first_line(error))
                self._unreachable = None if http_error(error) else error
                return cached

    def _ask_for_listing(self) -> Listing:
        api = hub.HfApi()
        commit = str(api.model_info(self._id, revision=self._revision).sha)
        entries = api.list_repo_tree(self._id, recursive=True, revision=commit)
        return Listing(commit, {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)})

    def _cached_listing(self) -> Listing | None:
        commit = self._ref.read_text().strip() if self._ref.is_file() else self._revision
        if not (snapshot := self._cache / "snapshots" / commit).is_dir():
            return None
        with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):
            tree = hub.get_cached_repo_tree(self._id, revision=commit)
            return Listing(commit, {entry.path: entry.size for entry in tree})
        files = [path for path in snapshot.rglob("*") if path.is_file()]
        return Listing(commit, {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in files}, False)

    @property
    def folder(self) -> Path:
        """Where the commit's files are, once they have been fetched."""
        return self._cache / "snapshots" / self.listing.commit

    def fetch(self, patterns: Sequence[str]) -> Path:
        """Download the matching files if need be, and return their folder."""
        commit, sizes, _ = self.listing
        files = [file for file in sizes if any(fnmatchcase(file, pattern) for pattern in patterns)]
        if absent := [file for file in files if not (self.folder / file).is_file()]:
            nbytes = sum(sizes[file] for file in absent)
            label = f"Downloading {nbytes / 1e9:.2f} GB of {self._id}"
            options: dict[str, Any] = {"revision": commit, "allow_patterns": [*map(glob.escape, absent)]}
            with self._translate_errors(), progress.task(label, nbytes) as advance:
                if self._unreachable:
                    raise OSError(f"{absent[0]} is not in the cache, and {first_line(self._unreachable)}")
                with_retries(lambda: hub.snapshot_download(self._id, tqdm_class=_byte_counter(advance), **options))
        # The reference moves only once the new commit has its weights, so that the old one works offline until then.
        has_weights = any(file.endswith(_WEIGHT_SUFFIXES) for file in files)
        if files and commit != self._revision and (has_weights or not self._ref.is_file()):
            with contextlib.suppress(OSError):  # the cache may be read-only
                self._point_ref_at(commit)
        return self.folder

    def _point_ref_at(self, commit: str) -> None:
        if not self._ref.is_file() or self._ref.read_text() != commit:
            self._ref.parent.mkdir(parents=True, exist_ok=True)
            self._ref.write_text(commit)

    @functools.cached_property
    def _header_folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="draftwire-")

    def fetch_headers(self, files: Sequence[str]) -> Path:
        """Return a folder that has at least the headers of these GGUF files. No weights are downloaded."""
        if all((self.folder / file).is_file() for file in files):
            return self.folder
        folder = Path(self._header_folder.name)
        for file in files:
            if not (path := folder / file).exists():
                with self._translate_errors():
                    copy_header(functools.partial(self._read_range, file), self.listing.sizes[file], path)
        return folder

    def _read_range(self, file: str, start: int, count: int) -> bytes:
        url = hub.hf_hub_url(self._id, file, revision=self.listing.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}

        def read() -> bytes:
            with get_session().stream("GET", url, headers=headers, timeout=DEADLINE_SECONDS) as response:
                hf_raise_for_status(response)
                data, skipped = bytearray(), 0 if response.status_code == 206 else start  # a mirror may send it all
                for chunk in response.iter_bytes():
                    data += chunk[skipped:]
                    skipped = max(0, skipped - len(chunk))
                    if len(data) >= count:
                        break
                return bytes(data[:count])

        return with_retries(read)

    def tensor_names(self, file: str) -> set[str]:
        """Read the tensor names from a safetensors file's header, without the weights."""
        with self._translate_errors():
            length = min(int.from_bytes(self._read_range(file, 0, 8), "little"), _MAX_SAFETENSORS_HEADER_BYTES)
            return set(json.loads(self._read_range(file, 8, length))) - {"__metadata__"}

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except DraftwireError:
            raise
        except HFValidationError:
            raise DraftwireError(f"model {self._name!r} is neither a folder nor a Hub name", Code.NOT_FOUND) from None
        except Exception as error:
            reason, code = self._explain(error)
            message = f"model {self._name!r} is not a folder and could not be fetched from the Hub: {reason}"
            raise DraftwireError(message, code) from None

    def _explain(self, error: Exception) -> tuple[str, Code]:
        if (answer := http_error(error)) is None:
            return first_line(error), Code.UNAVAILABLE
        reason = " ".join(re.sub(r"\(Request ID: [^)]*\)", "", str(answer)).split())[:1000]
        status = answer.response.status_code
        if status in RETRIED_STATUSES:
            return f"{reason} The Hub is busy or down; try again later.", Code.UNAVAILABLE
        if status == 403 and hub.get_token():
            advice = f"Your token has no access to it: request access at https://huggingface.co/{self._id}"
            return f"{reason} {advice}", Code.PERMISSION_DENIED
        if status in (401, 403) or isinstance(answer, hub.errors.RepositoryNotFoundError):
            reason += " To log in, set HF_TOKEN or run `hf auth login`."
        return reason, Code.NOT_FOUND


repository = functools.cache(Repository)
