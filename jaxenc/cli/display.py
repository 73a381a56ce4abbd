"""What a running job shows: a bar on a terminal, plain lines in a log, and the closing summary."""

import sys
import time
from typing import Any

from jaxenc.job.meter import Meter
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
    return f"{per_second:,.{(per_second < 100) + (0 < per_second < 1)}f} images/s"


def size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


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
        text = f"{meter.ended:,}/{meter.units:,} shards, {meter.images:,} images, {rate(meter.rate)}, "
        text += "time left unknown" if meter.seconds_left is None else f"{duration(meter.seconds_left)} left"
        if sys.stderr.isatty():
            if self._bar is None:
                from tqdm import tqdm

                form = "{percentage:3.0f}%|{bar}| {desc}"
                self._bar = tqdm(total=meter.units, bar_format=form, leave=False, dynamic_ncols=True)
            self._bar.n = meter.done
            self._bar.set_description_str(text)
        elif time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS
            say(text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def summary(outcome: Outcome, output: str) -> list[str]:
    meter, counts = outcome.meter, outcome.counts
    tally = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    lines = []
    if meter.images:
        compiling = f", after {duration(meter.seconds['compiling'])} of compiling" * (
            "compiling" in meter.seconds
        )
        lines.append(f"{meter.images:,} images in {duration(meter.elapsed)} ({rate(meter.rate)}){compiling}.")
        lines.append(_where_the_time_went(outcome))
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
        lines.append("warning: --where filtered out every sample.")
    return lines


def _where_the_time_went(outcome: Outcome) -> str:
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
