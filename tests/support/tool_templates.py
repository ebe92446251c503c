"""Small chat templates, one for each way of writing calls, and a harness for a grammar and its parser."""

import functools

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from draftwire.generation import Completion
from draftwire.request import Request
from draftwire_verifier.engine.grammar import Grammar
from draftwire_verifier.limits import Limits
from draftwire_verifier.output.chat.turn import ChatFormat
from draftwire_verifier.output.detokenizer import Detokenizer, DetokenizerOptions
from draftwire_verifier.output.parsing.content_grammar import content_grammar, prepare_schema
from draftwire_verifier.output.text import TargetTokenizer, TokenizerSpec

_GEMMA_VALUE = (
    '{% macro v(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ "{" }}'
    '{% for k, y in x|dictsort %}{{ k }}:{{ v(y) }}{{ "," * (not loop.last) }}{% endfor %}{{ "}" }}'
    '{% elif x is sequence %}[{% for y in x %}{{ v(y) }}{{ "," * (not loop.last) }}{% endfor %}]'
    "{% else %}{{ x|tojson }}{% endif %}{% endmacro %}"
)


def _deepseek(text):
    """Spell DeepSeek's full-width bars and its low blocks, which are written here as ! and ~."""
    return text.replace("!", "\uff5c").replace("~", "\u2581")


_CALLS = {
    "hermes": '{{ "\n" * (not loop.first) }}<tool_call>\n{{ f|tojson }}\n</tool_call>',
    "qwen-xml": "<tool_call>\n<function={{ f.name }}>\n{% for k, x in f.arguments|items %}<parameter={{ k }}>\n"
    "{{ x|tojson if x is iterable and x is not string else x }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "llama3": '{{ {"name": f.name, "parameters": f.arguments}|tojson }}',
    "mistral": "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments|tojson }}",
    "mistral-v11": "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments|tojson }}",
    "mistral-v3": '{{ "[TOOL_CALLS][" if loop.first else ", " }}{{ dict(f, id=c.id)|tojson }}{{ "]" * loop.last }}',
    "gemma4": "<|tool_call>call:{{ f.name }}{{ v(f.arguments) }}<tool_call|>",
    "glm": "\n<tool_call>{{ f.name }}\n{% for k, x in f.arguments|items %}<arg_key>{{ k }}</arg_key>\n"
    "<arg_value>{{ x if x is string else x|tojson }}</arg_value>\n{% endfor %}</tool_call>",
    "glm-4.7": "<tool_call>{{ f.name }}{% for k, x in f.arguments|items %}<arg_key>{{ k }}</arg_key>"
    "<arg_value>{{ x if x is string else x|tojson }}</arg_value>{% endfor %}</tool_call>",
    "deepseek-v3.1": _deepseek(
        '{{ "<!tool~calls~begin!>" * loop.first }}<!tool~call~begin!>{{ f.name }}<!tool~sep!>{{ f.arguments|tojson }}'
        '<!tool~call~end!>{{ "<!tool~calls~end!>" * loop.last }}'
    ),
    "deepseek-v3": _deepseek(  # it takes the arguments as JSON text
        '{{ "<!tool~calls~begin!>" if loop.first else "\n" }}<!tool~call~begin!>function<!tool~sep!>{{ f.name }}\n'
        '```json\n{{ "" + f.arguments }}\n```<!tool~call~end!>{{ "<!tool~calls~end!>" * loop.last }}'
    ),
    "deepseek-v4": _deepseek(
        '{{ "\n\n<!DSML!tool_calls>\n" * loop.first }}<!DSML!invoke name="{{ f.name }}">\n'
        '{% for k, x in f.arguments|items %}<!DSML!parameter name="{{ k }}" string="{{ (x is string)|tojson }}">'
        "{{ x if x is string else x|tojson }}</!DSML!parameter>\n{% endfor %}</!DSML!invoke>\n"
        '{{ "</!DSML!tool_calls>" * loop.last }}'
    ),
    "granite": "",  # its template only asks for the format
    "generic": "{{ f.name }} with {{ f.arguments }}",  # a format that we lack
}
FORMAT_NAMES = [*_CALLS]
SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>", "<|tool_call>", "<tool_call|>", '<|"|>']
SPECIAL += ["<|tool_call|>", _deepseek("!DSML!")]
ADDED = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
ADDED += _deepseek("<!tool~calls~begin!> <!tool~calls~end!> <!tool~call~begin!> <!tool~call~end!> <!tool~sep!>").split()
ADDED += ["<b>"]  # a word, and no marker


def template(name, opening=""):
    """`opening` starts the assistant's turn."""
    return (
        _GEMMA_VALUE
        + "{% if tools %}{{ tools|tojson }}{% endif %}"
        + ("Call with <|tool_call|> and a JSON list." if name == "granite" else "")
        + "{% for m in messages %}<|start|>{{ m.role }}\n"
        + "{% if m.reasoning %}<think>\n{{ m.reasoning }}\n</think>\n\n{% endif %}{{ m.content }}"
        + "{% for c in m.tool_calls %}{% set f = c.function %}"
        + _CALLS[name]
        + "{% endfor %}<|end|>{% endfor %}"
        + "{% if add_generation_prompt %}<|start|>assistant\n"
        + opening
        + "{% endif %}"
    )


@functools.cache
def byte_tokenizer(marker_tokens):
    """With merges that span the ends of calls' parts, as real vocabularies have."""
    merges = [
        ('"', "}"),
        ('"}', "}"),
        ("{", '"'),
        (">", "Ċ"),
        ("<", "/"),
        ("Ċ", "Ċ"),
        ('"', ","),
        ("}", "]"),
        (">", "["),
    ]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>", *(SPECIAL if marker_tokens else ())])
    backend.add_tokens([AddedToken(each, normalized=False) for each in ADDED if marker_tokens])
    return backend


class Harness:
    def __init__(self, source, backend, end="<|end|>"):
        self.source, self.end = source, backend.token_to_id(end)
        special = {"bos_token": "", "eos_token": end}
        spec = TokenizerSpec(backend, backend.get_vocab_size(), frozenset([self.end]), {"default": source}, special)
        self.tokenizer = TargetTokenizer(spec)
        self.chat = ChatFormat(self.tokenizer, {})

    def turn(self, limits=None, **fields):
        self.request = Request.read({"messages": [{"role": "user", "content": "Go."}]} | fields)
        return self.chat.turn(self.request, limits or Limits())

    def grammar(self, turn):
        prepare = functools.partial(prepare_schema, Limits())
        sources = turn.answer_format.grammars(content_grammar(self.request, Limits()), prepare)
        return Grammar(self.tokenizer, sources[0])  # the second would hide a fault in the first

    def encode(self, text):
        return self.tokenizer.encode(text, special=False)

    def allows(self, turn, tokens):
        grammar = self.grammar(turn)
        for token in self.encode(tokens) if isinstance(tokens, str) else tokens:
            if not grammar.allowed()[token]:
                return False
            grammar.advance(token)
        return bool(grammar.allowed()[self.end])

    def parse(self, turn, tokens, reason="stop"):
        """One piece for each token, joined."""
        parser, detokenizer, pieces = turn.parser(0), Detokenizer(self.tokenizer, DetokenizerOptions()), []
        tokens = self.encode(tokens) if isinstance(tokens, str) else tokens
        for at, token in enumerate(tokens):
            pieces.append(Completion())
            for source, text in detokenizer.push(token, at == len(tokens) - 1):
                parser.push(source, text, pieces[-1])
        pieces.append(Completion())
        pieces[-1].finish_reason = parser.finish(reason, pieces[-1])
        return Completion.join(pieces)
