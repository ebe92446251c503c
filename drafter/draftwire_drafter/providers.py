"""What a `--model` of the drafter names, and the provider that is built from it."""

import re
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.model_files import ModelFiles
from draftwire.provider import Provider
from draftwire_drafter.ngram import NgramProvider
from draftwire_drafter.vocabulary import read_vocabulary

_GROUP = "draftwire.providers"
_WITH_LOOKUP = "ngram+"


@dataclass(frozen=True)
class ProviderSpec:
    """A draft model's files, or a provider's class. Finding one loads no weights."""

    name: str
    source: ModelFiles | type[Provider]

    @classmethod
    def find(cls, name: str) -> "ProviderSpec":
        if name == "ngram":
            return cls(name, NgramProvider)
        if not Path(name).is_dir():
            if re.fullmatch(r"[\w.]+:[\w.]+", name):
                return cls(name, _load_class(EntryPoint(name, name, _GROUP)))
            for entry in entry_points(group=_GROUP, name=name):
                return cls(name, _load_class(entry))
        return cls(name, ModelFiles.open(name.removeprefix(_WITH_LOOKUP)))

    @property
    def may_tap(self) -> bool:
        """Whether its class asks for hidden states, as far as can be told without creating one."""
        return isinstance(self.source, type) and self.source.target_tap_layers is not Provider.target_tap_layers

    def build(
        self,
        *,
        device: str = "cpu",
        threads: int | None = None,
        int8: bool = True,
        vocabulary_file: Path | None = None,
        progress: bool = False,
    ) -> Provider:
        if not isinstance(self.source, ModelFiles):
            require(vocabulary_file is None, f"a draft vocabulary needs a draft model, which {self.name!r} is not")
            try:
                return self.source()
            except Exception as error:
                raise DraftwireError(f"cannot create the provider {self.name!r}: {first_line(error)}") from None
        from draftwire.runtime.backend import open_ops  # torch loads only now, so that `check` is quick
        from draftwire_drafter.draft_model import DraftModelProvider

        return DraftModelProvider(
            self.source,
            open_ops(device, threads),
            int8=int8,
            vocabulary=read_vocabulary(vocabulary_file, self.source.vocab_size) if vocabulary_file else None,
            with_lookup=self.name.startswith(_WITH_LOOKUP),
            progress=progress,
        )


def _load_class(entry: EntryPoint) -> type[Provider]:
    try:
        found = entry.load()
    except Exception as error:
        raise DraftwireError(
            f"cannot import the provider {entry.name!r}: {first_line(error)}", Code.NOT_FOUND
        ) from None
    if not (isinstance(found, type) and issubclass(found, Provider)):
        raise DraftwireError(f"{entry.name!r} is not a subclass of draftwire.provider.Provider")
    return found
