"""Drafts that the verifier makes itself, against plain decoding: a prediction, a named tool call and a copy."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import typer

from draftwire import Client
from draftwire_cli.options import TARGET
from draftwire_cli.pair import Processes
from harness import Run, alternate, report, start

app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False)

FILE = '''\
"""Splits a shared bill between friends."""

import csv
from collections import defaultdict


class Ledger:
    def __init__(self, people):
        self.people = sorted(people)
        self.paid = defaultdict(float)

    def record(self, person, amount):
        if person not in self.people:
            raise KeyError(person)
        self.paid[person] += amount

    def share(self):
        return sum(self.paid.values()) / len(self.people)

    def balances(self):
        share = self.share()
        return {person: self.paid[person] - share for person in self.people}


def read_ledger(path):
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    ledger = Ledger({row["person"] for row in rows})
    for row in rows:
        ledger.record(row["person"], float(row["amount"]))
    return ledger


def settle(ledger):
    owed = ledger.balances()
    payments = []
    while max(owed.values()) > 0.005:
        debtor = min(owed, key=owed.get)
        creditor = max(owed, key=owed.get)
        amount = min(-owed[debtor], owed[creditor])
        owed[debtor] += amount
        owed[creditor] -= amount
        payments.append((debtor, creditor, amount))
    return payments


def describe(payment):
    debtor, creditor, amount = payment
    return f"{debtor} pays {creditor} {amount:.2f}"


def main():
    ledger = read_ledger("trip.csv")
    print(f"Each share is {ledger.share():.2f}")
    for payment in settle(ledger):
        print(describe(payment))


if __name__ == "__main__":
    main()
'''
EDIT = f"Rename the class Ledger to Account. Reply with the whole file and nothing else.\n\n```python\n{FILE}```"

TYPOS = [
    "The library will be closed for repairs from the first of next month untill the end of spring. Books that are due "
    "during that time can be left in the box beside the main door, and no fines will be charged. The reading group "
    "will meet in the school hall insted, at the usual hour. Members who need a computer may use the ones at the "
    "community centre, wich has kindly agreed to stay open later on weekdays. We are sorry for the trouble.",
    "Before you change a bicycle tyre, turn the bike over and shift the chain onto the smallest cog. Let out the "
    "remaning air, then work one side of the tyre over the rim with a lever. Run your fingers carefuly around the "
    "inside, because the thorn or glass that caused the puncture is often still there. Put a little air into the new "
    "tube so that it holds its shape, and check that it is not pinched befor you pump it up fully.",
    "Glaciers form where more snow falls in winter than melts in summer. Over many years the lower layers are pressed "
    "into ice, and the whole mass begins to creep downhill under its own wieght. Rocks frozen into its base grind the "
    "valley floor, leaving the broad shape that hikers recognise long after the ice has dissapeared. Scientists "
    "measure the speed with stakes and satellites, and have found that it changes with the seasons.",
]

FIELDS = {"title": "string", "date": "string", "location": "string", "duration_minutes": "integer"}
PROPERTIES: dict[str, object] = {name: {"type": kind} for name, kind in FIELDS.items()}
PROPERTIES["priority"] = {"enum": ["low", "normal", "high"]}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
TOOL = {"name": "create_event", "description": "Put an event in the user's calendar.", "parameters": json.dumps(SCHEMA)}
EVENTS = [
    "Book the budget review for 2027-03-04 in Room 12. It takes 45 minutes and is urgent.",
    "I have a dentist appointment at the Harbour Clinic on 2027-01-19, for half an hour.",
    "Add lunch with the design team on 2027-02-11 at the corner cafe, about 90 minutes, nothing important.",
    "We need two hours on 2027-05-27 in the main hall for the fire safety training.",
    "Remind me of the piano lesson on 2027-04-08 at the music school. An hour, as usual.",
    "Schedule the launch rehearsal: studio B, 2027-06-15, 75 minutes, top priority.",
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
def prediction(model: str = TARGET, draft_model: str = "auto", max_tokens: int = 600, repeats: int = 3) -> None:
    """An edit of a 60-line file, with the old text as the prediction, with none, and with a useless one."""
    variants: dict[str, Mapping[str, Any]] = {
        "no prediction": {},
        "useless prediction": {"prediction": " ".join(TYPOS)},
        "prediction": {"prediction": FILE},
        "plain": PLAIN,
    }
    runs = compare(model, draft_model, [EDIT] * repeats, variants, max_tokens=max_tokens)
    report({name: runs[name] for name in ("no prediction", "useless prediction")}, "no prediction")


@app.command()
def tool_call(model: str = TARGET, draft_model: str = "auto", prompts: int = len(EVENTS)) -> None:
    """A named tool call with a five-field schema."""
    named = {"tools": [TOOL], "tool_choice": {"name": TOOL["name"]}, "parallel_tool_calls": False}
    compare(model, draft_model, EVENTS[:prompts], {"drafts": {}, "plain": PLAIN}, max_tokens=120, **named)


@app.command()
def typos(model: str = TARGET, draft_model: str = "auto", prompts: int = len(TYPOS)) -> None:
    """Fixing the typos in a paragraph, with no prediction given."""
    texts = [f"Fix the typos in this text. Reply with the corrected text only.\n\n{text}" for text in TYPOS[:prompts]]
    compare(model, draft_model, texts, {"drafts": {}, "plain": PLAIN}, max_tokens=160)


if __name__ == "__main__":
    app()
