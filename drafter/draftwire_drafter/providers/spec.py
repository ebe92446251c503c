"""What a `--model` of the drafter names, and the provider that is built from it."""

import re
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.provider import Provider
from draftwire.sources.files import ModelFiles, read_config
from draftwire.sources.heads import HeadSource, find_eagle3, find_mtp, is_eagle3
from draftwire_drafter.providers.ngram import NgramProvider
from draftwire_drafter.providers.vocabulary import read_vocabulary

_GROUP = "draftwire.providers"
_WITH_LOOKUP = "ngram+"
HEAD_OF = "mtp+"


@dataclass(frozen=True)
class ProviderSpec:
    """A draft model's files, a prediction head, or a provider's class. Finding one loads no weights."""

    name: str
    source: ModelFiles | HeadSource | type[Provider]

    @classmethod
    def find(cls, name: str, target: str | None = None) -> "ProviderSpec":
        """`target` is for an EAGLE-3 head, whose checkpoint has no tokenizer and often no embeddings."""
        if name == "ngram":
            return cls(name, NgramProvider)
        if not Path(name).is_dir():
            if name.startswith(HEAD_OF):
                return cls(name, find_mtp(ModelFiles.open(name.removeprefix(HEAD_OF))))
            if re.fullmatch(r"[\w.]+:[\w.]+", name):
                return cls(name, _load_class(EntryPoint(name, name, _GROUP)))
            for entry in entry_points(group=_GROUP, name=name):
                return cls(name, _load_class(entry))
        model = name.removeprefix(_WITH_LOOKUP)
        if not is_eagle3(config := read_config(model)):
            return cls(name, ModelFiles.open(model))
        require(model == name, f"{_WITH_LOOKUP} goes with a draft model, and {model!r} is an EAGLE-3 head")
        return cls(name, find_eagle3(name, config, target))

    @property
    def may_tap(self) -> bool:
        """Whether it asks for hidden states, as far as can be told without building it."""
        if isinstance(self.source, type):
            return self.source.target_tap_layers is not Provider.target_tap_layers
        return isinstance(self.source, HeadSource)

    def build(
        self,
        *,
        device: str = "cpu",
        threads: int | None = None,
        int8: bool = True,
        vocabulary_file: Path | None = None,
        progress: bool = False,
    ) -> Provider:
        if isinstance(self.source, type):
            require(vocabulary_file is None, f"a draft vocabulary needs a draft model, which {self.name!r} is not")
            try:
                return self.source()
            except Exception as error:
                raise DraftwireError(f"cannot create the provider {self.name!r}: {first_line(error)}") from None
        from draftwire.runtime.backends.devices import open_ops  # torch loads only now, so that `check` is quick
        from draftwire_drafter.providers.draft_model import DraftModelProvider
        from draftwire_drafter.providers.head import HeadProvider

        ops, files = (
            open_ops(device, threads),
            self.source.target if isinstance(self.source, HeadSource) else self.source,
        )
        vocabulary = read_vocabulary(vocabulary_file, files.vocab_size) if vocabulary_file else None
        if isinstance(self.source, HeadSource):
            return HeadProvider(self.source, ops, int8=int8, vocabulary=vocabulary)
        with_lookup = self.name.startswith(_WITH_LOOKUP)
        return DraftModelProvider(
            files, ops, int8=int8, vocabulary=vocabulary, with_lookup=with_lookup, progress=progress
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
