"""Resolves the drafter's `--model` to a provider, and builds it."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.lookup import NgramProvider
from draftwire.provider import Provider
from draftwire.sources.files import ModelFiles, digest_files, read_config
from draftwire.sources.head_kinds import MTP_ONLY, is_head
from draftwire.sources.heads import HeadLayout, HeadSource, find_eagle3, find_mtp
from draftwire.sources.installed import suggestion
from draftwire.sources.locating import weight_files
from draftwire_drafter.providers.pairing import Pairing, map_tokens, stored_tokenizer
from draftwire_drafter.providers.vocabulary import read_vocabulary

if TYPE_CHECKING:
    from draftwire.runtime.models.model import Model

_GROUP = "draftwire.providers"
_WITH_LOOKUP = "ngram+"
MTP_PREFIX = "mtp+"

QUANTIZATIONS = {"int8": "Q8_0", "q8_0": "Q8_0", "q5_0": "Q5_0", "q4_0": "Q4_0", "none": None}
"""The format that float weights are quantised to. Those that are quantised already stay as they are."""


@dataclass(frozen=True)
class ProviderSpec:
    """A draft model's files, a prediction head, or a provider's class. Finding one loads no weights."""

    name: str
    source: ModelFiles | HeadSource | type[Provider]
    target: str | ModelFiles | None = None

    @classmethod
    def find(cls, name: str, target: str | ModelFiles | None = None, headers_only: bool = False) -> "ProviderSpec":
        """Resolve a name. An EAGLE-3 head takes its tokenizer and embeddings from `target`."""
        if name == "ngram":
            return cls(name, NgramProvider)
        if not (Path(name).exists() or name.removeprefix(_WITH_LOOKUP).startswith("ollama:")):
            if name.startswith(MTP_PREFIX):
                if isinstance(target, ModelFiles) and name == MTP_PREFIX + target.name:  # it may have --tokenizer
                    return cls(name, find_mtp(target))
                return cls(
                    name, find_mtp(ModelFiles.open(name.removeprefix(MTP_PREFIX), headers_only=headers_only, head=True))
                )
            if re.fullmatch(r"[\w.]+:[\w.]+", name):
                return cls(name, _load_class(EntryPoint(name, name, _GROUP)))
            for entry in entry_points(group=_GROUP, name=name):
                return cls(name, _load_class(entry))
        model = name.removeprefix(_WITH_LOOKUP)
        config = read_config(model, headers_only)
        if not is_head(config):
            return cls(name, ModelFiles.open(model, headers_only=headers_only), target)
        require(model == name, f"{_WITH_LOOKUP} goes with a draft model, and {model!r} is a prediction head")
        if config.get(MTP_ONLY):
            return cls(name, find_mtp(ModelFiles.open(name, headers_only=headers_only, head=True)))
        return cls(name, find_eagle3(name, config, target))

    @property
    def may_tap(self) -> bool:
        """Whether it asks for hidden states, as far as can be told without building it."""
        if isinstance(self.source, type):
            return self.source.target_tap_layers is not Provider.target_tap_layers
        return isinstance(self.source, HeadSource)

    def download(self) -> None:
        if isinstance(self.source, ModelFiles):
            self.source.weight_files()
        elif isinstance(self.source, HeadSource):
            weight_files(self.source.name, pickled=self.source.layout is HeadLayout.EAGLE3)

    def pairing(self, target: ModelFiles) -> Pairing:
        """Compare the tokenizers, and raise if it cannot draft for this target. Only a draft model can translate."""
        same = self.source.tokenizer_fingerprint in ("", target.tokenizer_fingerprint)
        if isinstance(self.source, ModelFiles) and not same:
            return map_tokens(stored_tokenizer(self.source), stored_tokenizer(target)).pairing
        problems = [*self.source.mismatches(target.as_target())] if isinstance(self.source, HeadSource) else []
        if not same:
            problems.append(f"the tokenizers of {self.name!r} and {target.name!r} give different ids to some tokens")
        require(not problems, "; ".join(problems), Code.FAILED_PRECONDITION)
        return Pairing.SAME

    def build(
        self,
        *,
        device: str = "cpu",
        threads: int | None = None,
        quantization: str = "int8",
        vocabulary_file: Path | None = None,
        target_model: "Model | None" = None,
    ) -> Provider:
        """Load the provider. `target_model` is for one that runs on the target's queue."""
        if isinstance(self.source, type):
            require(vocabulary_file is None, f"a draft vocabulary needs a draft model, which {self.name!r} is not")
            try:
                return self.source()
            except Exception as error:
                raise DraftwireError(f"cannot create the provider {self.name!r}: {first_line(error)}") from None
        files = self.source.target if isinstance(self.source, HeadSource) else self.source
        vocabulary = read_vocabulary(vocabulary_file, files.vocab_size) if vocabulary_file else None
        if isinstance(self.source, ModelFiles):  # hashing frees the GIL, so it ends while torch is still importing
            digest = ThreadPoolExecutor(1, "digest").submit(digest_files, files.weight_files())
        from draftwire.runtime.backends.devices import open_ops  # torch loads only now, so that `check` is quick
        from draftwire.runtime.backends.sharded import ShardedOps
        from draftwire.runtime.weights.formats import FORMATS
        from draftwire_drafter.providers.draft_model import DraftModelProvider
        from draftwire_drafter.providers.head import HeadProvider

        if target_model and isinstance(target_model.ops, ShardedOps):  # the other ranks hold no drafter
            target_model = None
        ops = target_model.ops if target_model else open_ops(device, threads)
        weight_format = FORMATS[name] if (name := QUANTIZATIONS[quantization]) else None
        if isinstance(self.source, HeadSource):
            return HeadProvider(
                self.source, ops, quantization=weight_format, vocabulary=vocabulary, target=target_model
            )
        return DraftModelProvider(
            files,
            ops,
            digest,
            quantization=weight_format,
            target=self.target,
            vocabulary=vocabulary,
            with_lookup=self.name.startswith(_WITH_LOOKUP),
        )


def _load_class(entry: EntryPoint) -> type[Provider]:
    try:
        found = entry.load()
    except Exception as error:
        message = f"cannot import the provider {entry.name!r}: {first_line(error)}.{suggestion(entry.name)}"
        raise DraftwireError(message, Code.NOT_FOUND) from None
    if not (isinstance(found, type) and issubclass(found, Provider)):
        raise DraftwireError(f"{entry.name!r} is not a subclass of draftwire.provider.Provider")
    return found
