"""Downloads from the Hugging Face Hub. A process reads each repository at one commit, even if its branch moves."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils.tqdm import tqdm

from draftwire.errors import Code, DraftwireError, first_line


class _DownloadBar(tqdm):
    """Shows only the Hub client's bar that counts bytes. It starts after a second, so a cached model shows none."""

    label = ""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs |= {"desc": self.label, "bar_format": None, "delay": 1.0}
        if kwargs.get("unit") != "B" or str(kwargs.get("name")).endswith("transfer"):
            kwargs["disable"] = True
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]

    def set_description(self, *_: Any, **__: Any) -> None:
        """Ignore the Hub client's descriptions, which name its own stages."""

    set_description_str = set_postfix_str = set_description


class Repository:
    def __init__(self, name: str) -> None:
        self._name = name
        self._id, _, revision = name.partition("@")
        self._revision = revision or None  # the commit, after the first download

    def fetch(self, patterns: Sequence[str]) -> Path:
        """Download the matching files if need be, and return their folder."""
        bar = type("Bar", (_DownloadBar,), {"label": f"Downloading {self._id}"})
        with self._translate_errors():
            found = snapshot_download(self._id, revision=self._revision, allow_patterns=[*patterns], tqdm_class=bar)
        self._revision = Path(found).name
        return Path(found)

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The size of each file in the repository, or of those in the cache if the Hub does not answer."""
        with self._translate_errors():
            try:
                entries = HfApi().list_repo_tree(self._id, recursive=True, revision=self._revision)
                return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
            except Exception:
                with contextlib.suppress(Exception):
                    cached = snapshot_download(
                        self._id, revision=self._revision, allow_patterns=[], local_files_only=True
                    )
                    files = [path for path in Path(cached).rglob("*") if path.is_file()]
                    return {path.relative_to(cached).as_posix(): path.stat().st_size for path in files}
                raise

    def tensor_names(self, file: str) -> set[str] | None:
        """Read the tensor names from a safetensors header, or return None if the Hub will not send part of a file."""
        with contextlib.suppress(Exception):
            return set(HfApi().parse_safetensors_file_metadata(self._id, file, revision=self._revision).tensors)
        return None

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except HFValidationError:
            raise DraftwireError(f"model {self._name!r} is neither a folder nor a Hub name", Code.NOT_FOUND) from None
        except Exception as error:  # the Hub client raises its HTTP library's errors as well as its own
            reason = first_line(error)
            if isinstance(error, HfHubHTTPError):  # its first line is only a status, and the advice follows
                reason = " ".join(re.sub(r"\(Request ID: [^)]*\)", "", str(error)).split())[:1000]
            if isinstance(error, RepositoryNotFoundError):
                reason += " To log in, set HF_TOKEN or run `hf auth login`."
            message = f"model {self._name!r} is not a folder and could not be fetched from the Hub: {reason}"
            raise DraftwireError(message, Code.NOT_FOUND) from None


repository = functools.cache(Repository)
