"""One screen of `shmreplay top`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.constrain import Constrain
from rich.rule import Rule
from rich.table import Column, Table
from rich.text import Text

from shmreplay.cli import status, text
from shmreplay.cli.display import label
from shmreplay.cli.status import Facts
from shmreplay.cli.watching import Watch

_BLOCKS = " ▁▂▃▄▅▆▇█"
_EIGHTHS = " ▏▎▍▌▋▊▉"
_BAR_WIDTH = 10
_WIDE = 110
_NUMBERS = " {:>6} {:>8} {:>8} {:>6} {:>8}"
_NUMBERS_WIDTH = 59  # all of a row but its name and its state
_LEAST_STATE_WIDTH = 20
_TITLE_WIDTH = 11
_EDGE_WIDTH = 9
_VALUE_WIDTH = 16
_STATE_LINES = 2
_LEAST_BINS, _MOST_BINS = 3, 20
_TALLEST_GRAPH = 4


def screen(watches: list[Watch], chosen: int, width: int, height: int) -> Group:
    """Draws a row for each table that fits, and the chosen one in detail."""
    if not watches:
        return Group("", "Nothing to watch: waiting for a server to start.")
    shown = min(len(watches), max(1, height // 3))
    first = min(max(0, chosen - shown // 2), len(watches) - shown)
    parts: list[RenderableType] = [_overview(watches, range(first, first + shown), chosen, width)]
    watch = watches[chosen]
    place = f"  {chosen + 1} of {len(watches)}" * (len(watches) > 1)
    title = label(f"{watch.facts['server']}/{watch.facts['table']}", "bold")
    title.truncate(max(1, width - len(place) - 4), overflow="ellipsis")
    rule = Rule(title + Text(place, "not bold dim"), align="left", style="dim")
    parts += ["", Constrain(rule, width)]
    # Left for the two graphs and the histograms' bins, after all lines of fixed height.
    room = height - shown - 7 - _STATE_LINES - len(status.additions(watch.facts))
    graph_height = min(_TALLEST_GRAPH, max(1, room // 5))
    parts.append(_activity(watch, width, graph_height))
    bins = min(_MOST_BINS, room - 2 * graph_height)
    if bins >= _LEAST_BINS:
        parts += ["", _histograms(watch.histograms(bins), width)]
    return Group(*parts)


def _overview(watches: list[Watch], shown: range, chosen: int, width: int) -> Group:
    several = len({watch.facts["server"] for watch in watches}) > 1
    names = [
        label(f"{watch.facts['server']}/" * several + watch.facts["table"]) for watch in watches
    ]
    room = max(5, (width - _NUMBERS_WIDTH) // (2 if width >= _WIDE else 1))
    name_width = min(room, max(5, *(name.cell_len for name in names)))
    with_state = width - _NUMBERS_WIDTH - name_width >= _LEAST_STATE_WIDTH
    headers = _NUMBERS.format("ITEMS", "INSERT/s", "SAMPLE/s", "RATIO", "MEMORY")
    heading = f"  {'TABLE':{name_width}} {'FULL':{_BAR_WIDTH + 5}}{headers}"
    lines = [Text(heading + "  STATE" * with_state, "bold")]
    for place in shown:
        facts, name = watches[place].facts, names[place]
        if name.cell_len > name_width:  # its end tells it from its neighbours
            name = Text("…") + name[1 - name_width :]
        name.truncate(name_width, overflow="ellipsis", pad=True)
        name.stylize("bold" if place == chosen else "")
        if facts["waiting"] or facts["stopped_lock_holder"]:
            name.stylize(status.colour_of(facts))
        rates = map(_figure, watches[place].rates().values())
        state = (status.hindrances(facts) or ["ready"])[0]
        lines.append(
            Text.assemble(
                ("▸ " if place == chosen else "  ", "cyan"),
                name,
                " ",
                _gauge(facts, _BAR_WIDTH),
                f" {status.percent_full(facts):>3}%",
                _NUMBERS.format(text.brief(facts["size"]), *rates, text.size(facts["bytes"])),
                (f"  {state}" * with_state, status.colour_of(facts)),
            )
        )
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return Group(*lines)


def _activity(watch: Watch, width: int, graph_height: int) -> Table:
    facts = watch.facts
    graph_width = max(1, width - _TITLE_WIDTH - _VALUE_WIDTH - 2)
    rows = Table.grid(
        Column(style="cyan", width=_TITLE_WIDTH, no_wrap=True),
        Column(width=width - _TITLE_WIDTH, no_wrap=True),
    )
    fill = f"{text.brief(facts['size'])} of {text.brief(facts['max_size'])}"
    rows.add_row("Items", _gauge(facts, graph_width) + f"  {fill}")
    for title, history, colour in (
        ("Inserts", watch.insert_rates, "green"),
        ("Samples", watch.sample_rates, "magenta"),
    ):
        recent = list(history)[-graph_width:]
        lines = [Text(line, colour) for line in sparkline(recent, graph_width, graph_height)]
        if recent:
            lines[0].append(f"  {text.brief(recent[-1])}/s", "bold default")
        if recent and graph_height > 1:
            lines[1].append(f"  peak {text.brief(max(recent))}/s", "dim default")
        rows.add_row(title, Group(*lines))
    limiter = watch.attachment.config.limiter
    limited = status.of_limiter(limiter)["max_diff"] is not None
    ratios = [
        f"{text.brief(facts['sampled'] / max(1, facts['inserted']))} samples per insert so far"
    ]
    now = watch.rates()["samples_per_insert"]
    if now is not None:
        ratios.append(f"{text.brief(now)} now")
    if limited:
        ratios.append(f"target {limiter.samples_per_insert:g}")
    rows.add_row("Ratio", ", ".join(ratios))
    for title, line in status.additions(facts).items():
        rows.add_row(title, label(line))
    states = [*(status.hindrances(facts) or ["ready; nobody waits"]), ""][:_STATE_LINES]
    rows.add_row("State", Text("\n".join(states), status.colour_of(facts)))
    return rows


def _histograms(histograms: dict[str, Facts], width: int) -> Table:
    half = (width - 2) // 2
    sides = []
    for title, name, write, colour in (
        ("Priority", "priority", text.brief, "yellow"),
        ("Age", "age_seconds", text.duration, "blue"),
    ):
        edges, counts = histograms[name]["edges"], histograms[name]["counts"]
        scale = " (log scale)" * histograms[name]["logarithmic"]
        span = " to ".join(dict.fromkeys(map(write, edges[:1] + edges[-1:]))) or "no items"
        lines = [Text.assemble((title, "cyan"), (f"  {span}{scale}", "dim"))]
        for edge, count in zip(edges, counts, strict=False):
            share = (
                f"{count / sum(counts):.0%}" if 200 * count > sum(counts) else "<1%" * bool(count)
            )
            length = bar(count / max(counts), max(1, half - _EDGE_WIDTH - 6))
            lines.append(
                Text.assemble(
                    f"{write(edge):>{_EDGE_WIDTH}} ", (length, colour), (f" {share}", "dim")
                )
            )
        sides.append(Group(*lines))
    grid = Table.grid(Column(width=half + 2, no_wrap=True), Column(width=half, no_wrap=True))
    grid.add_row(*sides)
    return grid


def _gauge(facts: Facts, width: int) -> Text:
    cells = math.ceil(width * facts["size"] / facts["max_size"] - 0.5) or min(1, facts["size"])
    return Text.assemble(("━" * cells, "cyan"), ("─" * (width - cells), "bright_black"))


def _figure(value: float | None) -> str:
    return "-" if value is None else text.brief(value)


def bar(share: float, width: int) -> str:
    """Draws a share of the width, rounded up so that only zero is blank."""
    whole, eighths = divmod(math.ceil(8 * width * share), 8)
    return "█" * whole + _EIGHTHS[eighths].strip()


def sparkline(values: Sequence[float], width: int, height: int) -> list[str]:
    """Draws lines from the top down, scaled from 0 to the peak, the last value at the right."""
    peak = max(values, default=0) or 1
    levels = [math.ceil(8 * height * (value / peak)) for value in values]
    return [
        "".join(_BLOCKS[min(8, max(0, level - 8 * line))] for level in levels).rjust(width)
        for line in reversed(range(height))
    ]
