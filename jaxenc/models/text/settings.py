"""The flags that ask for text embeddings. Importing this module doesn't import JAX."""

import dataclasses

from jaxenc.errors import RequestError
from jaxenc.options import changed_from_default, option, require_at_least


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextSettings:
    text_model: str | None = option(
        None,
        "Also store each caption's embedding, from a T5, CLIP or language model, or a diffusers pipeline: "
        "a folder, a Hub id or a bucket's URL.",
    )
    text_weights: tuple[str, ...] = option(
        (),
        "One safetensors file for each of --text_model's encoders, in order, in place of its own weights: "
        "as ComfyUI and musubi-tuner keep them.",
    )
    text_field: str = option("caption", "The field to embed. The results are named after it.")
    text_length: int | None = option(
        None,
        "The most tokens of a caption: a pipeline's max_sequence_length. By default the pipeline's own, "
        "512 for T5, and 77 for CLIP.",
    )
    text_layer: int | None = option(
        None,
        "Store hidden_states[N], numbered as transformers does: -2 is the layer before last. By default "
        "the last layer, or the pipeline's choice.",
    )

    def __post_init__(self) -> None:
        require_at_least(2, text_length=self.text_length)
        if self.text_field == "":
            raise RequestError("--text_field is empty.")
        if self.text_model == "":
            raise RequestError("--text_model is empty. To do without a config's, set it to null there.")
        if self.text_model is None and (given := changed_from_default(self)):
            raise RequestError(f"--{next(iter(given))} has no effect without --text_model.")

    def names_used(self) -> dict[str, str]:
        """The field names that flags depend on, each with its flag."""
        return {self.text_field: "text_field"} if self.text_model else {}
