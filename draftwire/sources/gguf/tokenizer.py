"""Builds the tokenizer that a GGUF file describes."""

import functools
from typing import Any, NamedTuple

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from draftwire.errors import Code, first_line
from draftwire.sources.gguf.header import GgufHeader
from draftwire.sources.tokenizer import TokenizerSource

SPACE = "▁"
# In characters. Each cut of a piece is looked up, and may be a merge.
MAX_PIECE_LENGTH = 512  # as in SentencePiece itself
MAX_TOTAL_PIECE_LENGTH = 1 << 22  # Gemma's have 1.5 million
_KEY = "tokenizer.ggml."
_ADVICE = "give the model's own tokenizer with --tokenizer"


class PreTokenizer(NamedTuple):
    """How a byte-level tokenizer splits text before it merges. A GGUF file holds only a name for this."""

    patterns: tuple[str, ...]
    nfc: bool = False
    ignore_merges: bool = False  # a word that is in the vocabulary is not built from merges
    bos: bool = False  # whether to add BOS, if the file does not say


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"


def _word_pattern(letters: str, digits: str, marks: str = "") -> str:
    spaces = r"\s*[\r\n]+|\s+(?!\S)|\s+"
    return rf"{_CONTRACTION}|{_LEAD}{letters}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{spaces}"


def _cased_word_pattern(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return words + f"|{digits}|" + r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_QWEN2 = _word_pattern(r"\p{L}", r"\p{N}")
_LLAMA3 = _word_pattern(r"\p{L}", r"\p{N}{1,3}")
_PRE_TOKENIZERS = {
    ("gpt-2",): PreTokenizer((_GPT2,)),
    ("smollm", "starcoder", "refact"): PreTokenizer((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"): PreTokenizer((_LLAMA3,), ignore_merges=True, bos=True),
    ("dbrx", "smaug-bpe"): PreTokenizer((_LLAMA3,)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_QWEN2,), nfc=True),
    ("megrez", "kormo"): PreTokenizer((_QWEN2,)),
    ("qwen35",): PreTokenizer(
        (_word_pattern(r"[\p{L}\p{M}]", r"\p{N}", r"\p{M}"),)
    ),  # as llama.cpp: NFC if the file says
    ("tekken", "pixtral"): PreTokenizer((_cased_word_pattern("", r"\p{N}"),), ignore_merges=True, bos=True),
    ("gpt-4o",): PreTokenizer((_cased_word_pattern(f"{_CONTRACTION}?", r"\p{N}{1,3}"),), ignore_merges=True),
    ("deepseek-coder",): PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}")),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _PRE_TOKENIZERS.items() for name in names}

# Most files name one EOS, and most models have several. Like llama.cpp, we know the others by their text.
_END_TOKENS = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}
    | {"<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>"}
)
_HARMONY_END_TOKENS = frozenset({"<|return|>", "<|call|>", "<|endoftext|>"})  # there <|end|> ends only a message
_PHI_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")  # its other special tokens take the whitespace after them
_SPECIAL_TOKEN_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_UNSUPPORTED = ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents", "add_sep_token")


def _per_token(header: GgufHeader, key: str, default: int) -> NDArray[np.generic]:
    count = len(header.get(f"{_KEY}tokens", list, []))
    values = header.get(_KEY + key, np.ndarray, np.full(count, default))
    if len(values) < count:
        header.refuse(f"is damaged: its {_KEY}{key} is shorter than its vocabulary")
    return values[:count]


def _tokenizer_model(header: GgufHeader) -> str:
    model = header.get(f"{_KEY}model", str, "none")
    return "gemma4" if model == "llama" and header.get(f"{_KEY}pre", str, "") == "gemma4" else model  # Ollama's name


def _token_id(header: GgufHeader, role: str) -> int | None:
    default = {"unknown": 0, "bos": 1, "eos": 2}.get(role, -1) if _tokenizer_model(header) == "llama" else -1
    token = header.get(f"{_KEY}{role}_token_id", int, default)
    return token if 0 <= token < len(header.get(f"{_KEY}tokens", list, [])) else None


def end_tokens(header: GgufHeader) -> set[int]:
    """Return the ids of all tokens that end an answer."""
    tokens, types = header.get(f"{_KEY}tokens", list, []), _per_token(header, "token_type", TokenType.NORMAL)
    spellings = _HARMONY_END_TOKENS if {"<|return|>", "<|call|>"}.issubset(tokens) else _END_TOKENS
    ends = {index for index, token in enumerate(tokens) if token in spellings}
    ends |= {
        int(index) for index in np.flatnonzero(types == TokenType.CONTROL) if tokens[index] == "</s>"
    }  # otherwise it is HTML
    eos_ids = header.get(f"{_KEY}eos_token_ids", np.ndarray, np.empty(0))  # only Ollama writes it
    ends |= set(np.flatnonzero(np.isin(np.arange(len(tokens)), eos_ids)).tolist())
    return ends | {token for role in ("eos", "eot", "eom") if (token := _token_id(header, role)) is not None}


class GgufTokenizer(TokenizerSource):
    def __init__(self, header: GgufHeader) -> None:
        self._header, self._tokenizer_model = header, _tokenizer_model(header)
        self._tokens = tokens = list[str](header.get(f"{_KEY}tokens", list, []))
        if not tokens:
            header.refuse(f"has no vocabulary; {_ADVICE}", Code.NOT_FOUND)
        self._types = _per_token(header, "token_type", TokenType.NORMAL)
        if self._tokenizer_model != "gpt2":  # the converter turns "▁" in these into spaces
            for index in self._of_type(TokenType.USER_DEFINED):
                tokens[index] = tokens[index].replace(" ", SPACE)
        self.vocabulary = {token: index for index, token in enumerate(tokens)}
        # As in llama.cpp, text becomes the last id of a repeated token.
        self.aliases = {at: last for at, token in enumerate(tokens) if (last := self.vocabulary[token]) != at}
        for index in self._of_type(TokenType.UNUSED):
            if tokens[index] == f"[PAD{index}]":  # the converter invents these for padding rows
                self.vocabulary.pop(tokens[index], None)

    def _of_type(self, *types: TokenType) -> list[int]:
        return list(np.flatnonzero(np.isin(self._types, types)).tolist())

    @functools.cached_property
    def special_tokens(self) -> dict[str, str]:
        ids = {name: _token_id(self._header, role) for role, name in _SPECIAL_TOKEN_NAMES.items()}
        return {name: self._tokens[token] for name, token in ids.items() if token is not None}

    @functools.cached_property
    def chat_templates(self) -> dict[str, str]:
        key = "tokenizer.chat_template"
        keys = [each for each in self._header.metadata if each == key or each.startswith(f"{key}.")]
        return {each[len(key) + 1 :] or "default": self._header.get(each, str) for each in keys}

    @property
    def chats_need_bos(self) -> bool:
        if self._tokenizer_model == "gemma4":  # early files say that there is no BOS, wrongly
            return True
        pre_tokenizer = PRE_TOKENIZERS.get(self._header.get(f"{_KEY}pre", str, ""))
        default = self._tokenizer_model != "gpt2" or bool(pre_tokenizer and pre_tokenizer.bos)
        return self._header.get(f"{_KEY}add_bos_token", bool, default)

    def check(self) -> None:
        header, pre = self._header, self._header.get(f"{_KEY}pre", str, "default")
        if self._tokenizer_model not in ("gpt2", "llama", "gemma4"):
            problem = f"a tokenizer of the kind {self._tokenizer_model[:40]!r}"
        elif self._tokenizer_model == "gpt2" and pre not in PRE_TOKENIZERS:
            problem = f"the pre-tokenizer {pre[:40]!r}"
        elif unsupported := [key for key in _UNSUPPORTED if header.get(_KEY + key, bool, False)]:
            problem = f"the tokenizer setting {unsupported[0]}"
        elif header.get(f"{_KEY}metaspace.prepend_scheme", str, "never") != "never":
            problem = "the tokenizer setting metaspace.prepend_scheme"
        else:
            return
        header.refuse(f"has {problem}, which is not supported; {_ADVICE}", Code.UNIMPLEMENTED)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        self.check()
        header, tokens, named = self._header, self._tokens, self.special_tokens
        architecture, pre = header.get("general.architecture", str, ""), header.get(f"{_KEY}pre", str, "")
        if pre == "refact" and architecture.startswith("granite"):
            pre = "gpt-2"  # as Granite's tokenizer.json has it; the converter's trial text cannot tell the two apart
        pre_tokenizer = PRE_TOKENIZERS[pre] if self._tokenizer_model == "gpt2" else None
        prefixed_by_default = self._tokenizer_model == "llama" and not architecture.startswith("gemma")
        prefixed = not pre_tokenizer and header.get(f"{_KEY}add_space_prefix", bool, prefixed_by_default)
        tokenizer = self._byte_level(pre_tokenizer) if pre_tokenizer else self._sentencepiece(prefixed)
        user_defined = set(self._of_type(TokenType.USER_DEFINED))
        special = set(self._of_type(TokenType.CONTROL, TokenType.UNKNOWN)) | (end_tokens(header) - user_defined)
        added = []
        for index in sorted(special | user_defined):
            # A run of spaces is matched once they have been replaced.
            spaced = index in user_defined and SPACE in tokens[index] and not prefixed
            rstrip = architecture == "phi3" and tokens[index] not in _PHI_KEEPS_SPACE_AFTER
            added.append(AddedToken(tokens[index], special=index in special, normalized=spaced, rstrip=rstrip))
        tokenizer.add_tokens([token for token in added if token.content in self.vocabulary])
        wanted = {"bos_token": self.chats_need_bos, "eos_token": header.get(f"{_KEY}add_eos_token", bool, False)}
        ends = {name: named[name] for name in wanted if wanted[name] and named.get(name) in self.vocabulary}
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[part for part in ("bos_token", "$A", "eos_token") if part == "$A" or part in ends],
            special_tokens=[{"id": name, "ids": [self.vocabulary[t]], "tokens": [t]} for name, t in ends.items()],
        )
        return tokenizer

    def _bpe(self, merges: list[tuple[str, str]], **options: Any) -> Tokenizer:
        try:
            return Tokenizer(models.BPE(self.vocabulary, merges, **options))
        except Exception as error:  # tokenizers raises nothing narrower
            self._header.refuse(f"has a damaged tokenizer: {first_line(error)}")

    def _stored_merges(self) -> list[tuple[str, str]]:
        merges = [merge.partition(" ")[::2] for merge in self._header.get(f"{_KEY}merges", list)]
        if not all(left + right in self.vocabulary for left, right in merges):  # tokenizers can panic on these
            self._header.refuse("is damaged: a merge of its tokenizer makes no token")
        return merges

    def _byte_level(self, pre_tokenizer: PreTokenizer) -> Tokenizer:
        tokenizer = self._bpe(self._stored_merges(), ignore_merges=pre_tokenizer.ignore_merges)
        if self._header.get(f"{_KEY}normalizer.nfc", bool, pre_tokenizer.nfc):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self, prefixed: bool) -> Tokenizer:
        merges = self._scored_merges() if self._tokenizer_model == "llama" else self._stored_merges()
        unknown = {"unk_token": token} if (token := self.special_tokens.get("unk_token")) in self.vocabulary else {}
        tokenizer = self._bpe(merges, byte_fallback=True, fuse_unk=True, **unknown)
        prefix, strip = ([normalizers.Prepend(SPACE)], [decoders.Strip(" ", 1, 0)]) if prefixed else ([], [])
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
        tokenizer.decoder = decoders.Sequence(steps)
        return tokenizer

    def _scored_merges(self) -> list[tuple[str, str]]:
        """Derive BPE merges from SentencePiece scores: each way to split a piece is a merge, best score first."""
        known, order = self.vocabulary, np.argsort(-_per_token(self._header, "scores", 0).astype(float), kind="stable")
        pieces = [self._tokens[index] for index in order[self._types[order] == TokenType.NORMAL].tolist()]
        if max(map(len, pieces), default=0) > MAX_PIECE_LENGTH or sum(map(len, pieces)) > MAX_TOTAL_PIECE_LENGTH:
            self._header.refuse(
                f"has a piece of over {MAX_PIECE_LENGTH} characters, or over {MAX_TOTAL_PIECE_LENGTH} in all of them"
            )
        return [
            (left, right)
            for piece in pieces
            for cut in range(1, len(piece))
            if (left := piece[:cut]) in known and (right := piece[cut:]) in known
        ]
