"""Draft vocabularies: the frequent tokens that a draft model's output matrix is cut down to."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from draftwire.errors import require
from draftwire.inputs.textfile import read_json
from draftwire.inputs.tokens import check_token_ids
from draftwire.sources.files import ModelFiles


def read_vocabulary(path: Path, vocab_size: int) -> list[int]:
    """Read a JSON list of ids in any order, and return them ascending."""
    ids = read_json(path)
    valid = isinstance(ids, list) and ids and all(type(token) is int for token in ids)
    require(valid, f"{path} must hold a JSON list of token ids")
    check_token_ids(str(path), ids, vocab_size)
    return sorted(set(ids))


def rank_vocabulary(files: ModelFiles, texts: Iterable[str], size: int) -> tuple[list[int], float]:
    """Return the `size` most frequent ids, best first, and the share of the corpus that they cover.

    End-of-sequence ids come first, since a corpus seldom has them. Ties, unseen tokens among them,
    go to the lower id: tokenizers number their merges by frequency.
    """
    counts: Counter[int] = Counter()
    for text in texts:
        counts.update(files.tokenizer.encode(text, add_special_tokens=False).ids)
    require(counts, "the corpus holds no text")
    ends = files.eos_token_ids()
    ranked = sorted(range(files.vocab_size), key=lambda token: (token not in ends, -counts[token], token))[:size]
    return ranked, sum(counts[token] for token in ranked) / counts.total()
