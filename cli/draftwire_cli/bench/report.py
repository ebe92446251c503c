"""The results of `draftwire bench` as a table, a verdict and a plot."""

from collections.abc import Sequence
from html import escape

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from draftwire import Info
from draftwire.serving.logs import printable
from draftwire_cli.bench.run import Case

_MIN_SPEEDUP = 1.1  # a smaller gain is within the drift between two runs


def verdict(cases: Sequence[Case]) -> list[str]:
    lines = []
    for load in dict.fromkeys(case.concurrency for case in cases):
        best = max((case for case in cases if case.concurrency == load), key=lambda case: case.speedup)
        answer = "yes" if best.speedup >= _MIN_SPEEDUP and best.accepted else "no"
        lines.append(
            f"Does speculation pay with {load} at once? {answer}: {best.speedup:.2f}x at best, with {best.drafter}"
        )
    return lines


def show(console: Console, info: Info, cases: Sequence[Case]) -> None:
    names = ["at\nonce", "plain\ntok/s", "spec.\ntok/s", "speed\nup", "acc.\nlength"]
    names += ["draft", "hand\noff", "verify", "other", "same\nids"]
    for drafter in dict.fromkeys(case.drafter for case in cases):
        console.print(Text(printable(f"{info.target.model} on {info.backend}, drafted by {drafter}")), soft_wrap=True)
        table = Table(*(Column(name, justify="right") for name in names), box=box.SIMPLE, padding=(0, 0, 0, 1))
        for case in (case for case in cases if case.drafter == drafter):
            table.add_row(
                str(case.concurrency),
                f"{case.plain_rate:.1f}",
                f"{case.speculative_rate:.1f}",
                f"{case.speedup:.2f}x",
                f"{case.accepted_length:.2f}",
                *(
                    f"{share:.0%}"
                    for share in (case.draft_share, case.handoff_share, case.verify_share, case.other_share)
                ),
                "yes" if case.identical else "NO",
            )
        console.print(table)
    for line in verdict(cases):
        console.print(Text(printable(line)), soft_wrap=True)


def svg(model: str, cases: Sequence[Case]) -> str:
    """Draw two bars for each case, plain above speculative."""
    scale = 480 / max(max(case.plain_rate, case.speculative_rate, 1e-9) for case in cases)

    def text(x: float, y: float, content: str, weight: str = "normal") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{weight}">{escape(printable(content))}</text>'

    parts = [text(16, 26, f"{model}: decoded tokens a second", "bold")]
    for index, case in enumerate(cases):
        top = 58 + 76 * index
        parts.append(text(16, top, f"{case.drafter}, {case.concurrency} at once"))
        bars = (
            ("plain", case.plain_rate, "#9aa0a6", ""),
            ("speculative", case.speculative_rate, "#1a7f37", f" ({case.speedup:.2f}x)"),
        )
        for y, (name, rate, colour, note) in zip((top + 8, top + 30), bars, strict=True):
            bar = f'<rect x="110" y="{y}" width="{rate * scale:.1f}" height="18" fill="{colour}"/>'
            parts += [text(16, y + 14, name), bar, text(116 + rate * scale, y + 14, f"{rate:.1f}{note}")]
    size = f'width="720" height="{50 + 76 * len(cases)}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
        f'<rect {size} fill="white"/>{"".join(parts)}</svg>\n'
    )
