"""A named tool call with a five-field schema: with drafts against plain decoding, on one verifier."""

import functools
import secrets

import typer

from draftwire import Client
from draftwire.request import Tool
from draftwire_cli.options import DRAFTER, TARGET
from draftwire_cli.pair import Processes
from harness import Run, alternate, report, start

SCHEMA = """{"type": "object", "properties": {
  "title": {"type": "string"}, "date": {"type": "string"}, "location": {"type": "string"},
  "duration_minutes": {"type": "integer"}, "priority": {"enum": ["low", "normal", "high"]}},
  "required": ["title", "date", "location", "duration_minutes", "priority"]}"""
TOOL = Tool("create_event", "Put an event in the user's calendar.", SCHEMA)
REQUESTS = (
    "Book the budget review for 2027-03-04 in Room 12. It takes 45 minutes and is urgent.",
    "I have a dentist appointment at the Harbour Clinic on 2027-01-19, for half an hour.",
    "Add lunch with the design team on 2027-02-11 at the corner cafe, about 90 minutes, nothing important.",
    "We need two hours on 2027-05-27 in the main hall for the fire safety training.",
    "Remind me of the piano lesson on 2027-04-08 at the music school. An hour, as usual.",
    "Schedule the launch rehearsal: studio B, 2027-06-15, 75 minutes, top priority.",
)


def main(model: str = TARGET, drafter: str = DRAFTER, requests: int = len(REQUESTS)) -> None:
    with Processes() as processes:
        address = start(processes, "drafter", model=drafter).address
        client = Client(start(processes, "verifier", model=model, drafter=address).address)
        salts = {depth: secrets.token_hex(8) for depth in (0, None)}  # each reuses only its own prefill of the tool

        def call(depth: int | None, request: str) -> Run:
            answer = client.generate(
                request,
                tools=[TOOL],
                tool_choice={"type": "function", "function": {"name": TOOL.name}},
                max_tokens=200,
                max_draft_tokens=depth,
                cache_salt=salts[depth],
            )
            if answer.finish_reason != "tool_calls":
                raise SystemExit(f"the call was cut off: {answer.tool_calls}")
            seconds = answer.timings.first_token_seconds, answer.timings.decode_seconds
            return Run(answer.tool_calls[0].arguments, answer.usage.completion_tokens, *seconds)

        contenders = {"plain": functools.partial(call, 0), "speculative": functools.partial(call, None)}
        report(alternate(REQUESTS[:requests], contenders), "plain")  # type: ignore[arg-type]


if __name__ == "__main__":
    typer.run(main)
