"""Request bodies whose cost their sender chooses. At a `scale` of 1 each once crashed or stalled a verifier."""

from typing import Any, NamedTuple

HI = [{"role": "user", "content": "Hi"}]
COSTLY_WORD = "costly"
TEMPLATE = (
    f"{{% if messages[-1].content.startswith('{COSTLY_WORD}') %}}{{{{ 'a' * messages[-1].content[6:] | int }}}}"
    "{% endif %}{% if tools %}<tool_call>\n<function=example>\n<parameter=example>\n{% endif %}"
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}"
    "{% for call in each.tool_calls or [] %}<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for name, value in call.function.arguments.items() %}<parameter={{ name }}>\n{{ value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}<|im_start|>assistant\n"
)
"""It has Qwen3.5's tool calls, and leaves schemas out, so that the context does not refuse a large one first."""


class Burst(NamedTuple):
    """So many copies of a body, sent at once."""

    body: dict[str, Any]
    route: str = "/v1/chat/completions"
    copies: int = 1


def _chat(copies: int = 1, **fields: Any) -> Burst:
    return Burst({"messages": HI, "max_tokens": 16} | fields, copies=copies)


def _with_tool(schema: dict[str, Any]) -> Burst:
    return _chat(tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}], tool_choice="required")


def _chain(length: int) -> dict[str, Any]:
    def link(index: int) -> dict[str, Any]:
        return {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{index}"}}}

    return link(0) | {"$defs": {f"d{index}": link(index + 1) for index in range(length)} | {f"d{length}": {}}}


def bursts(scale: int) -> dict[str, Burst]:
    forced = {
        "type": "array",
        "prefixItems": [{"type": "boolean"}],
        "items": {"type": "string", "pattern": "^a{5000}$"},
        "minItems": 1000 * scale,
        "x-guidance": {"whitespace_flexible": False, "whitespace_pattern": None},
    }
    branches = [{"type": "object", "properties": {f"p{index}": {"type": "string"}}} for index in range(1200 * scale)]
    branching = {"type": "object", "properties": {"a": {"anyOf": branches, "oneOf": branches}}}
    optional = {"regex": "a?" * 20_000 * scale}
    return {
        f"a chain of {1000 * scale:,} definitions": _chat(structured_outputs={"json": _chain(1000 * scale)}),
        "the same as a tool": _with_tool(_chain(1000 * scale)),
        f"{1000 * scale:,} forced strings, n 24": _chat(structured_outputs={"json": forced}, n=24),
        f"the regex a{{{100_000 * scale}}}, n 128": _chat(
            structured_outputs={"regex": f"a{{{100_000 * scale}}}"}, n=128
        ),
        f"the regex a? {20_000 * scale:,} times": _chat(structured_outputs=optional),
        f"a tool with {1200 * scale:,} anyOf and oneOf": _with_tool(branching),
        f"{4 * scale} costly grammars at once": _chat(4 * scale, structured_outputs={"regex": "a?" * 20_000}),
        f"{12 * scale} /tokenize calls of 2 MiB of spaces": Burst({"prompt": " " * (2 << 20)}, "/tokenize", 12 * scale),
        f"{30 * scale} bodies of a million ids": Burst({"prompt": [1] * 1_000_000}, "/v1/completions", 30 * scale),
        f"{scale} predictions of 1 MiB, n 128": _chat(scale, prediction="the fox " * (1 << 17), n=128),
        f"a template that makes {1.5 * scale:g} GB": _chat(
            messages=[{"role": "user", "content": f"{COSTLY_WORD}{1_500_000_000 * scale}"}]
        ),
        f"{9 * scale} requests with n 128": _chat(9 * scale, n=128, ignore_eos=True),
    }
