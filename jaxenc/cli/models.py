"""`jaxenc models`: the names that `--model` knows."""

import dataclasses

from jaxenc.models.loading.presets import list_presets


@dataclasses.dataclass(frozen=True)
class ModelsSettings:
    """The command has no flags."""


def models(settings: ModelsSettings) -> int:
    rows = [("--model", "Resolution", "It gives"), *list_presets()]
    width = 2 + max(len(name) for name, _, _ in rows)
    for name, resolution, summary in rows:
        print(f"{name:<{width}}{resolution!s:<12}{summary}")
    print("\n--model also takes a Hub id, a URL, or a local checkpoint.")
    return 0
