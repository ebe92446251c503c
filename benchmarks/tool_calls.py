"""Counts the right tool calls of any OpenAI-compatible server on twenty requests, each with several tools.

A request passes if its one call has the expected name and arguments, and the next answer has the result's key fact.
"""
# ruff: noqa: E501 (a case reads best on one line)

import json
from typing import Any, NamedTuple

import httpx
import typer

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def tool(name: str, description: str, required: int, /, **properties: dict[str, Any]) -> dict[str, Any]:
    """Define a tool, of whose properties the first so many are required."""
    parameters = {"type": "object", "properties": properties, "required": [*properties][:required]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


ASSISTANT = [
    tool("get_weather", "Get the current weather in a city.", 1, city=TEXT, unit={"enum": ["celsius", "fahrenheit"]}),
    tool("convert_currency", "Convert money. Currencies are ISO codes.", 3, amount={"type": "number"}, source=TEXT, target=TEXT),
    tool("get_stock_price", "Get the latest price of a stock by its ticker symbol.", 1, ticker=TEXT),
    tool("set_timer", "Start a timer.", 1, minutes=NUMBER, label=TEXT),
]  # fmt: skip
CODING = [
    tool("read_file", "Read a text file.", 1, path=TEXT | {"pattern": r"^(?!\.)\S+$"}, max_lines=NUMBER),
    tool("list_directory", "List the files in a directory.", 1, path=TEXT),
    tool("search_code", "Search the project's source for a text.", 1, query=TEXT | {"maxLength": 4000}),
    tool("run_command", "Run a shell command and return its output.", 1, command=TEXT),
]
SHOP = [
    tool("get_order", "Look up an order's status.", 1, order_id=NUMBER),
    tool("find_customer", "Find a customer by email address.", 1, email=TEXT | {"format": "email"}),
    tool("check_stock", "Count the units of some products in the warehouse.", 1, skus={"type": "array", "items": TEXT}),
    tool("create_ticket", "Open a support ticket.", 2, title=TEXT, priority={"enum": ["low", "normal", "high"]}),
]


class Case(NamedTuple):
    tools: list[dict[str, Any]]
    question: str
    name: str
    arguments: dict[str, Any]  # a call may have more; an expected string need only be part of the given one
    result: str
    fact: str


CASES = [
    Case(ASSISTANT, "What is the weather in Bergen right now?", "get_weather", {"city": "Bergen"}, '{"celsius": 13, "sky": "rain"}', "13"),
    Case(ASSISTANT, "How warm is it in São Paulo, in fahrenheit?", "get_weather", {"city": "Paulo", "unit": "fahrenheit"}, '{"fahrenheit": 84}', "84"),
    Case(ASSISTANT, "Convert 250 euros to Japanese yen.", "convert_currency", {"amount": 250, "source": "EUR", "target": "JPY"}, '{"converted": 41275}', "41275"),
    Case(ASSISTANT, "How many US dollars is 19.5 British pounds today?", "convert_currency", {"amount": 19.5, "source": "GBP", "target": "USD"}, '{"converted": 25.35}', "25.35"),
    Case(ASSISTANT, "What is NVDA trading at?", "get_stock_price", {"ticker": "NVDA"}, '{"price": 173.42}', "173.42"),
    Case(ASSISTANT, "Get me Apple's share price.", "get_stock_price", {"ticker": "AAPL"}, '{"price": 288.17}', "288.17"),
    Case(ASSISTANT, "Start a 12 minute timer for the pasta, and tell me when it will ring.", "set_timer", {"minutes": 12}, '{"rings_at": "6:47"}', "6:47"),
    Case(CODING, "Which port does config/server.toml set?", "read_file", {"path": "config/server.toml"}, 'host = "localhost"\nport = 7319', "7319"),
    Case(CODING, "Show me the first 2 lines of notes.txt.", "read_file", {"path": "notes.txt", "max_lines": 2}, "Buy saffron\nCall the plumber", "saffron"),
    Case(CODING, "Which files are in the directory src/parsers?", "list_directory", {"path": "src/parsers"}, "lexer.py\nzigzag.py", "zigzag"),
    Case(CODING, "Search the code for parse_header and tell me which file has it.", "search_code", {"query": "parse_header"}, "net/frames.py:88: def parse_header(data):", "frames.py"),
    Case(CODING, "Run `git branch --show-current` and tell me the branch.", "run_command", {"command": "git branch --show-current"}, "fix-tulip-cache", "tulip"),
    Case(CODING, "Run pytest. How many tests pass?", "run_command", {"command": "pytest"}, "412 passed in 9.1s", "412"),
    Case(CODING, "Read LICENSE and tell me who holds the copyright.", "read_file", {"path": "LICENSE"}, "Copyright 2019 Quillfeather Ltd", "Quillfeather"),
    Case(SHOP, "Where is order 55012?", "get_order", {"order_id": 55012}, '{"status": "in transit", "city": "Leipzig"}', "Leipzig"),
    Case(SHOP, "Who is the customer with the address kim@example.com?", "find_customer", {"email": "kim@example.com"}, '{"customer_number": 90417}', "90417"),
    Case(SHOP, "How many units of AX-200 do we have?", "check_stock", {"skus": ["AX-200"]}, '{"AX-200": 347}', "347"),
    Case(SHOP, "Check the stock of B-7 and C-9 together.", "check_stock", {"skus": ["B-7", "C-9"]}, '{"B-7": 58, "C-9": 0}', "58"),
    Case(SHOP, "Open a high priority ticket titled 'Checkout is down', and give me its number.", "create_ticket", {"title": "Checkout is down", "priority": "high"}, '{"ticket": 6621}', "6621"),
    Case(SHOP, "When will order 731 arrive?", "get_order", {"order_id": 731}, '{"status": "shipped", "arrives": "Thursday"}', "Thursday"),
]  # fmt: skip


def _matches(expected: object, given: object) -> bool:
    return expected in given if isinstance(expected, str) and isinstance(given, str) else expected == given


def failure(client: httpx.Client, case: Case, thinking: bool = False) -> str | None:
    """Run one case, and return what went wrong, if anything did."""
    chat: list[dict[str, Any]] = [{"role": "user", "content": case.question}]
    options = {"tools": case.tools, "temperature": 0, "max_tokens": 1500 if thinking else 150}

    def ask() -> Any:
        body = options | {"messages": chat, "chat_template_kwargs": {"enable_thinking": thinking}}
        reply = client.post("/v1/chat/completions", json=body, timeout=600).json()
        return reply["choices"][0]["message"] if "choices" in reply else reply

    first = ask()
    if len(calls := first.get("tool_calls") or []) != 1:
        return f"not one call: {first}"
    function = calls[0]["function"]
    arguments = json.loads(function["arguments"])
    if function["name"] != case.name or not all(_matches(x, arguments.get(key)) for key, x in case.arguments.items()):
        return f"another call: {function}"
    chat += first, {"role": "tool", "tool_call_id": calls[0]["id"], "content": case.result}
    second = ask()
    has_fact = case.fact.lower() in (second.get("content") or "").lower().replace(",", "")
    return None if has_fact else f"the result is not used: {second}"


def main(url: str = "http://127.0.0.1:8000", thinking: bool = False) -> None:
    with httpx.Client(base_url=url, trust_env=False) as client:
        passed = 0
        for case in CASES:
            problem = failure(client, case, thinking)
            passed += problem is None
            print(f"{case.question} {problem or 'passed'}"[:400], flush=True)
    print(f"{passed} of {len(CASES)} passed")


if __name__ == "__main__":
    typer.run(main)
