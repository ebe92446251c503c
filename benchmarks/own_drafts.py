"""Drafts that the verifier makes itself, against plain decoding: a prediction, a named tool call and a copy."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import typer

from draftwire import Client
from draftwire_cli.options import DRAFTER, TARGET
from draftwire_cli.pair import Processes
from harness import Run, alternate, report, start

app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False)

FILE = '''\
"""A small stock room."""

import json


class Stock:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        if count < 1:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise KeyError(name)
        self.items[name] -= count
        if not self.items[name]:
            del self.items[name]

    def total(self):
        return sum(self.items.values())

    def low(self, limit):
        return [name for name, count in self.items.items() if count < limit]


def load(path):
    stock = Stock()
    with open(path) as file:
        for name, count in json.load(file).items():
            stock.add(name, count)
    return stock


def save(stock, path):
    with open(path, "w") as file:
        json.dump(stock.items, file, indent=2)


def report(stock):
    lines = []
    for name in sorted(stock.items):
        lines.append(f"{name}: {stock.items[name]}")
    lines.append(f"total: {stock.total()}")
    return "\\n".join(lines)


def main():
    stock = load("stock.json")
    stock.add("bolts", 40)
    stock.remove("nuts", 5)
    print(report(stock))
    print("running low:", stock.low(10))
    save(stock, "stock.json")


if __name__ == "__main__":
    main()
'''
EDIT = f"Rename the class Stock to Inventory. Reply with the whole file and nothing else.\n\n```python\n{FILE}```"

TYPOS = [
    "The harbour town wakes early. Before the sun has cleared the hills, the fishing boats are alredy tied up at the "
    "quay, and the crews are stacking crates of ice beside the market hall. Buyers from the city walk between the "
    "rows with there notebooks, and nobody raises a voice. By eight o'clock the floor has been washed, the gulls have "
    "given up, and the first ferry of the day is backing slowly away from the pier with a handfull of passengers.",
    "Thank you for your order. We recieved your payment on Monday, and the parcel left our warehouse this morning. It "
    "should reach you within five working days. If nobody is at home, the driver will leave a card that explains how "
    "to arrange a seperate delivery. Please keep the box until you have checked that every part is there, because we "
    "can only accept returns in the orignal packaging. Our support team is happy to answer any questions.",
    "A sourdough starter is a mixture of flour and water in which wild yeast and bacteria live together. It needs to "
    "be fed once a day if it is kept on the counter, and about once a week in the fridge. A healthy starter doubles "
    "in size within a few hours and smells pleasently sour. If a grey liquid forms on top, the starter is hungry, but "
    "it is definately not dead: pour the liquid off, feed it twice, and it will be ready for baking agian.",
]

FIELDS = {"title": "string", "date": "string", "city": "string", "attendees": "integer", "remind": "boolean"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}
TOOL = {"name": "create_event", "description": "Adds an event to the calendar.", "parameters": json.dumps(SCHEMA)}
EVENTS = [
    "Book the budget review in Lisbon on 2031-03-14 for 6 people, and remind me.",
    "Put a team lunch in Oslo on 2031-06-02 in my calendar. We will be 11. No reminder.",
    "Schedule the product launch for 2031-09-30 in Toronto with 120 guests and a reminder.",
    "Add a chess evening in Vienna, 2031-11-08, 4 players, no need to remind me.",
    "I have a dentist visit in Leeds on 2031-01-21, only me. Please remind me.",
    "Plan a design workshop on 2031-04-17 in Kyoto for 25 people, without a reminder.",
]
PLAIN = {"max_draft_tokens": 0}


def answer(client: Client, prompt: str, **options: Any) -> Run:
    """Tool calls count as text, so that the report compares them too."""
    whole = client.generate(prompt, **options)
    text, timings = whole.text + repr([(call.name, call.arguments) for call in whole.tool_calls]), whole.timings
    print(f"{whole.usage.completion_tokens} tokens, {whole.speculation.summary()}")
    return Run(text, whole.usage.completion_tokens, timings.first_token_seconds, timings.decode_seconds)


def compare(
    model: str, draft_model: str, prompts: Sequence[str], variants: Mapping[str, Mapping[str, Any]], **options: Any
) -> dict[str, list[Run]]:
    """Only decoding is timed, so the variants share one prefill."""
    with Processes() as processes:
        flags: dict[str, Any] = {"model": model}
        if draft_model != "none":
            flags["drafter"] = start(processes, "drafter", model=draft_model, target=model).address
        client = Client(start(processes, "verifier", **flags).address)
        contenders: dict[str, Callable[[str], Run]] = {
            name: functools.partial(answer, client, **options, **more) for name, more in variants.items()
        }
        runs = alternate(prompts, contenders)
    report(runs, "plain")
    return runs


@app.command()
def prediction(model: str = TARGET, draft_model: str = DRAFTER, max_tokens: int = 600) -> None:
    """An edit of a 60-line file, with the old text as the prediction, with none, and with a useless one."""
    variants: dict[str, Mapping[str, Any]] = {
        "no prediction": {},
        "useless prediction": {"prediction": " ".join(TYPOS)},
        "prediction": {"prediction": FILE},
        "plain": PLAIN,
    }
    runs = compare(model, draft_model, [EDIT], variants, max_tokens=max_tokens)
    report({name: runs[name] for name in ("no prediction", "useless prediction")}, "no prediction")


@app.command()
def tool_call(model: str = TARGET, draft_model: str = DRAFTER, prompts: int = len(EVENTS)) -> None:
    """A named tool call with a five-field schema."""
    named = {"tools": [TOOL], "tool_choice": {"name": TOOL["name"]}, "parallel_tool_calls": False}
    compare(model, draft_model, EVENTS[:prompts], {"drafts": {}, "plain": PLAIN}, max_tokens=120, **named)


@app.command()
def typos(model: str = TARGET, draft_model: str = DRAFTER, prompts: int = len(TYPOS)) -> None:
    """Fixing the typos in a paragraph, with no prediction given."""
    texts = [f"Fix the typos in this text. Reply with the corrected text only.\n\n{text}" for text in TYPOS[:prompts]]
    variants: dict[str, Mapping[str, Any]] = {
        "drafts": {},
        "drafts, at most 6": {"max_draft_tokens": 6},
        "plain": PLAIN,
    }
    compare(model, draft_model, texts, variants, max_tokens=160)


if __name__ == "__main__":
    app()
