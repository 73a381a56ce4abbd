"""What a running job shows: a bar on a terminal, plain lines in a log, and the closing summary."""

import sys
import time
import warnings
from typing import TYPE_CHECKING, Any

from jaxenc.pipeline.meter import Meter
from jaxenc.wording import counted

if TYPE_CHECKING:
    from jaxenc.job.runner import Outcome

_LINE_SECONDS = 30


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    for limit, size, unit in ((120, 1, "s"), (7200, 60, "min"), (172_800, 3600, "h")):
        if seconds < limit:
            return f"{seconds / size:.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds / 86_400:.1f} days"


def rate(per_second: float) -> str:
    decimals = 2 if 0 < per_second < 1 else 1 if per_second < 100 else 0
    return f"{per_second:,.{decimals}f} images/s"


class Display:
    def __init__(self) -> None:
        self._bar: Any = None
        self._next_line = time.monotonic() + 10

    def log(self, message: str) -> None:
        if self._bar is None:
            say(message)
        else:
            self._bar.write(message, file=sys.stderr)

    def update(self, meter: Meter) -> None:
        left = "time left unknown" if meter.seconds_left is None else f"{duration(meter.seconds_left)} left"
        text = f"{meter.ended:,}/{counted(meter.units, 'shard')}, {counted(meter.images, 'image')}, "
        text += "compiling" if meter.compiling_since else f"{rate(meter.rate)}, {left}"
        if sys.stderr.isatty() or _is_in_notebook():
            if self._bar is None:
                self._bar = _new_bar(meter.units)
            self._bar.n = meter.done
            self._bar.set_description_str(text)
        elif time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS
            say(text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _is_in_notebook() -> bool:
    return "ipykernel" in sys.modules


def _new_bar(total: int) -> Any:
    """A widget in a notebook that has ipywidgets, and text elsewhere."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the widgets are missing.
        from tqdm.auto import tqdm

    return tqdm(total=total, bar_format="{percentage:3.0f}%|{bar}| {desc}", leave=False, dynamic_ncols=True)


def note_lines(report: dict[str, Any]) -> list[str]:
    return [
        f"{counted(note['count'], 'record')}, such as {note['first_key']}: {note['message'].rstrip('.')}."
        for note in report.get("notes", {}).values()
    ]


def summary(outcome: "Outcome", output: str) -> list[str]:
    meter, counts = outcome.meter, outcome.summary
    tally = ", ".join(f"{counts[name]:,} {name}" for name in ("written", "filtered", "skipped"))
    lines = []
    if meter.images:
        line = f"{counted(meter.images, 'image')} in {duration(meter.elapsed)} ({rate(meter.rate)})"
        if compiling := meter.seconds["compiling"]:
            line += f", besides {duration(compiling)} of compiling"
        lines += [f"{line}.", _where_the_time_went(outcome)]
    if used := [bucket for bucket in counts.get("buckets", ()) if bucket["count"]]:
        listed = ", ".join(f"{b['size'][0]}x{b['size'][1]}: {b['count']:,}" for b in used)
        lines.append(f"Records in each bucket: {listed}.")
    lines += note_lines(counts)
    if outcome.complete:
        lines.append(f"Complete: {tally}, in {output}.")
    elif not outcome.remaining:
        lines.append(f"This worker's share is done: {tally}. The last worker to finish completes {output}.")
    else:
        failed = ", ".join(dict.fromkeys(failure.input for failure in meter.failures[:5]))
        lines.append(
            f"Not complete: {tally}; shards unfinished: {outcome.remaining:,}"
            + (f" ({failed})." if failed else ".")
        )
        lines.append("Mend what made them fail, and run the command again to resume.")
    if counts["skipped"]:
        lines.append(
            "`jaxenc status --skipped` with this folder as --input lists the skipped samples and why."
        )
    if outcome.complete and not counts["written"]:
        lines.append("warning: every sample was filtered out, by --where or a transform that gave None.")
    return lines


def _where_the_time_went(outcome: "Outcome") -> str:
    meter = outcome.meter
    waiting, both = meter.seconds["input"], meter.seconds["input and device"]
    spent = {"waiting for input": waiting, "device": both - waiting, "writing": meter.elapsed - both}
    shares = ", ".join(f"{name} {max(0, seconds) / meter.elapsed:.0%}" for name, seconds in spent.items())
    advice = {
        "waiting for input": "more --loader_workers or --download_threads, --reduced_decode, or `convert`",
        "device": "more machines (--worker_count)" if outcome.on_cpu else "another --batch_size",
        "writing": "a larger --shard_size, fewer fields (--keep), or a faster --output",
    }[max(spent, key=lambda name: spent[name])]
    return f"Time: {shares}. To go faster: {advice}."
