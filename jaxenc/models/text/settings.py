"""The flags that rewrite captions and ask for their embeddings. Importing this module doesn't import JAX."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxenc.errors import RequestError
from jaxenc.options import changed_from_default, option, require_at_least
from jaxenc.transforms.captions import ONE, Captions, template_names

CAPTION_FLAGS = ("caption_lines", "caption_template")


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
    text_field: str = option(
        "caption", "The field that holds the caption, or a list of them. Embeddings are named after it."
    )
    caption_lines: bool = option(False, "Each line of a caption that isn't empty is a caption of its own.")
    caption_template: str | None = option(
        None, "Rewrite each caption, as in 'sks, {caption}' or 'a photo of a {label}'. Braces name a field."
    )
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
        if self.caption_template is not None and not self.caption_template.strip():
            raise RequestError("--caption_template is empty. To do without a config's, set it to null there.")
        template_names(self.caption_template)
        unused = [name for name in changed_from_default(self) if name not in self.caption_settings]
        if self.text_model is None and unused:
            raise RequestError(f"--{unused[0]} has no effect without --text_model.")

    @property
    def caption_settings(self) -> dict[str, Any]:
        """Those that change the stored captions, by flag name."""
        given = changed_from_default(self, *CAPTION_FLAGS)
        return given and given | {"text_field": self.text_field}

    def captions(self, field: str, classes: Sequence[str], label: str = "label") -> Captions | None:
        """`field` is what samples call --text_field. None if their captions are stored as they come."""
        if not self.text_model and not self.caption_settings:
            return None
        return Captions(
            field=field,
            lines=self.caption_lines,
            template=self.caption_template,
            classes=classes,
            label=label,
        )

    def names_used(self) -> dict[str, str]:
        """The field names that flags depend on, each with its flag."""
        if self.caption_template is not None:  # It may make captions for samples that have none.
            names = template_names(self.caption_template)
            return {self.text_field if name == ONE else name: "caption_template" for name in names}
        if self.text_model:
            return {self.text_field: "text_field"}
        return {self.text_field: "caption_lines"} if self.caption_lines else {}
