"""Finds a model among a file's weights, and translates its names to its family's own and back."""

import dataclasses
import re
from collections.abc import Collection, Iterable

from jaxenc.errors import RequestError
from jaxenc.models.loading.files import first_few

# What training leaves beside the model. Anything else must be a weight that we use.
_TRAINING_STATE = re.compile(
    r"(loss|loss_fn|perceptual_loss|discriminator|(model_)?ema(_model)?|optimizer)\..*"
    r"|(lpips(_vgg|_alex)?|inception_model)\..*"
    r"|colorize|global_step|epoch"
    r"|quantize\.(codebook_used|embedding\.(cluster_size|embed_avg))"
)


@dataclasses.dataclass(frozen=True)
class Naming:
    """One publisher's names, as pairs of fragments: theirs, then ours. `^` is the start of a name."""

    style: str
    pairs: tuple[tuple[str, str], ...] = ()

    def to_ours(self, name: str) -> str:
        name = f"^{name}"
        for theirs, ours in self.pairs:
            name = name.replace(theirs, ours)
        return name[1:]

    def to_theirs(self, name: str) -> str:
        name = f"^{name}"
        for theirs, ours in reversed(self.pairs):
            name = name.replace(ours, theirs)
        return name[1:]


def find_prefix(names: Collection[str], anchor: re.Pattern[str]) -> str | None:
    """What precedes `encoder.` in the autoencoder's names, such as `state_dict.first_stage_model.`."""
    found = sorted({match[1] for name in names if (match := anchor.fullmatch(name))})
    # A conditioning stage encodes masks or depth, and LlamaGen extracts its codes with `model`, not `ema`.
    for second_choice in (r"cond_stage", r"(\b|_)ema(\b|_)"):
        found = [prefix for prefix in found if not re.search(second_choice, prefix)] or found
    if len(found) > 1:
        raise RequestError(
            f"it holds several autoencoders, under {first_few(found)} Save the one you want alone."
        )
    return found[0] if found else None


def model_names(names: Iterable[str], prefix: str) -> list[str]:
    """The names under `prefix`, without it and without training state."""
    inside = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    return [name for name in inside if not _TRAINING_STATE.fullmatch(name)]


def refuse_misfits(context: str, **faults: list[str]) -> None:
    """`faults` are the names of weights by what is wrong with them, such as `missing`."""
    if report := "; ".join(
        f"{fault} weights: {first_few(names)}" for fault, names in faults.items() if names
    ):
        raise RequestError(f"{context}: {report}.")
