"""The arrays of sd-scripts' cached text, for each of its trainers that caches any."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxenc.dataset.reader import trusted_model
from jaxenc.errors import RequestError
from jaxenc.export import cache_checks
from jaxenc.export.cache_folder import Row
from jaxenc.export.export import Export

if TYPE_CHECKING:
    from jaxenc.models.text.model import ConfiguredComponent

Arrays = dict[str, np.ndarray]


class _Masks(NamedTuple):
    clips: list[np.ndarray]
    t5: np.ndarray


def sdxl(export: Export, row: Row) -> Arrays:
    embedding, pooled = _outputs(export, row)
    first, second = np.split(embedding, widths(export)[:1], axis=-1)
    return {"hidden_state1": first, "hidden_state2": second, "pool2": pooled}


def sd3(export: Export, row: Row) -> Arrays:
    (embedding, pooled), masks = _outputs(export, row), _masks(export, row)
    clips, t5 = np.split(embedding, [-len(masks.t5)])
    return {
        "lg_out": clips[:, : sum(widths(export)[:2])],
        "lg_pooled": pooled,
        "t5_out": t5,
        "clip_l_attn_mask": masks.clips[0],
        "clip_g_attn_mask": masks.clips[1],
        "t5_attn_mask": masks.t5,
        "apply_lg_attn_mask": np.array(False),
        "apply_t5_attn_mask": np.array(False),
    }


def flux(export: Export, row: Row) -> Arrays:
    embedding, pooled = _outputs(export, row)
    return {
        "l_pooled": pooled,
        "t5_out": embedding,
        "txt_ids": np.zeros((len(embedding), 3), np.float32),
        "t5_attn_mask": _masks(export, row).t5,
        "apply_t5_attn_mask": np.array(False),
    }


def _outputs(export: Export, row: Row) -> list[np.ndarray]:
    """The padded embedding, and the pooled one."""
    stored = (export.padded_embedding(row.record), row.record[export.pooled or ""])
    return [cache_checks.only_caption(export, array).astype(np.float32) for array in stored]


def _masks(export: Export, row: Row) -> _Masks:
    """Ones for each encoder's real tokens. SD3 may lack its T5, which then has none."""
    length, caption = t5_length(export), "".join(row.captions)
    clips, t5 = [], np.zeros(length, np.int64)
    for each in _encoders(export):
        if each.architecture.max_tokens:
            count = len(each.tokenizer.encode(caption, each.length)[0])
            clips.append((np.arange(each.length) < count).astype(np.int64))
        else:
            t5[: len(each.tokenizer.encode(caption, length)[0])] = 1
    return _Masks(clips, t5)


def widths(export: Export) -> list[int]:
    """Of the pipeline's encoders, in its order. A manifest of format 2 states none."""
    stated = export.manifest["text_model"].get("widths")
    return list(stated or (each.architecture.width for each in _encoders(export)))


def t5_length(export: Export) -> int:
    """SD3's embedding starts with its CLIPs' states, and FLUX.1's holds none of them."""
    clip = _encoders(export)[0]
    return int(export.padding["length"] - (0 if clip.depth is None else clip.length))


@functools.lru_cache(1)
def _encoders(export: Export) -> list["ConfiguredComponent"]:
    """Their tokenizers and configs. A dataset that stores the padding's states holds no count of tokens."""
    from jaxenc.models.loading.resolve import find_files
    from jaxenc.models.text.files import find_text_model
    from jaxenc.models.text.model import describe_model
    from jaxenc.models.text.settings import TextSettings

    made = export.manifest["text_model"]
    try:
        name = export.settings.text_model or trusted_model(made["name"], "text_model")
        found = find_text_model(*find_files(name))
        if found.pipeline.name != made["pipeline"]:
            raise RequestError(f"{name} is {found.pipeline.name}")
        return describe_model(found, TextSettings(text_model=name)).components
    except RequestError as error:
        raise RequestError(
            f"sd-scripts' files need the tokenizers and configs of {made['pipeline']}, though no weights. "
            f"Give that pipeline as --text_model: {error}"
        ) from None
