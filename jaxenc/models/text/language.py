"""A pipeline's language model with the user's settings applied, and the function that runs it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxenc.errors import RequestError, SampleError
from jaxenc.models.text import chat
from jaxenc.models.text.decoder import Decoder, DecoderArchitecture
from jaxenc.models.text.decoder_tokenizer import load_decoder_tokenizer
from jaxenc.models.text.files import ComponentFiles, ModelFiles
from jaxenc.models.text.layers import PackedTokens, Tokens
from jaxenc.models.text.model import hidden_depth
from jaxenc.models.text.pipelines import Pipeline
from jaxenc.models.text.prompts import Prompter, PromptTask
from jaxenc.models.text.protocol import TextArchitecture
from jaxenc.models.text.settings import TextSettings
from jaxenc.models.text.tokenizer import errors_of_tokenizer


@dataclasses.dataclass(frozen=True)
class LanguageModel:
    """It has the members of `TextModel` that a job uses."""

    pipeline: Pipeline
    files: ComponentFiles
    architecture: DecoderArchitecture
    """Without the layers that aren't used."""
    prompter: Prompter
    depths: tuple[int, ...]
    """The layers before each of the states that are stored."""

    is_packed = True

    @property
    def parts(self) -> list[tuple[ComponentFiles, TextArchitecture]]:
        return [(self.files, self.architecture)]

    @property
    def drops_padding(self) -> bool:
        return self.pipeline.padding != "attended"

    @property
    def width(self) -> int:
        return len(self.depths) * self.architecture.width

    @property
    def longest(self) -> int:
        return self.prompter.most_ids()

    @property
    def stored_length(self) -> int:
        return self.longest - self.prompter.prompt.dropped

    @property
    def padded_length(self) -> int:
        return self.stored_length

    @property
    def default_dtype(self) -> str:
        """States before the final norm can overflow float16."""
        return "float16" if self.architecture.final_norm and len(self.depths) == 1 else "bfloat16"

    def identity(self) -> dict[str, Any]:
        return {
            "text_length": [self.prompter.length],
            "text_layer": [[list(self.depths), self.architecture.final_norm]],
        }

    def hashed(self, digests: list[str]) -> list[Any]:
        tokenizer = self.prompter.tokenizer
        padding = None if self.drops_padding else [tokenizer.pad_id, tokenizer.pads_left]
        rules = [tokenizer.definition, tokenizer.start_ids, tokenizer.end_ids, padding]
        template = self.prompter.template and [self.prompter.template, self.prompter.text("a")]
        return [self.pipeline.name, digests, rules, template]

    def task(self, field: str, dtype: str, length_ratio: int) -> PromptTask:
        is_stacked = self.pipeline.joined == "stacked"
        return PromptTask(
            field=field,
            prompter=self.prompter,
            shared_ids=self.prompter.shared_ids(),
            most_ids=self.longest,
            vocab_size=self.architecture.vocab_size,
            stores_padding=not self.drops_padding,
            length_ratio=length_ratio,
            dtype=dtype,
            row_shape=(len(self.depths), self.architecture.width) if is_stacked else (self.width,),
        )

    def embed(
        self, networks: Sequence[Decoder], items: jax.Array, dtype: DTypeLike, *, packed: bool
    ) -> list[jax.Array]:
        """Items -> float32 embeddings `[n, tokens, width]`, or `[n, tokens, layers, width]`."""
        (network,), tokenizer, shared = networks, self.prompter.tokenizer, self.prompter.shared_ids()
        pad_id, visible, kept = tokenizer.pad_id or 0, items > 0, items != 0
        tokens = (
            PackedTokens(visible, kept, dtype, network.config.width) if packed else Tokens(visible, dtype)
        )
        # Padding on the left sees nothing and is seen by nothing, so one token gives all of its rows.
        pads = int(tokenizer.pads_left and not self.drops_padding)
        prefix_ids = jnp.array([pad_id] * pads + shared, jnp.int32)
        ids = jnp.where(visible, items - 1, pad_id)
        states, prefix = network(ids, tokens, prefix_ids, jnp.arange(len(prefix_ids)) >= pads, self.depths)
        states = jnp.where(kept[..., None, None], states, 0)
        states = jnp.concatenate([jnp.broadcast_to(prefix, (len(items), *prefix.shape)), states], axis=1)
        if pads:
            padding = self.longest - len(shared) - visible.sum(axis=1, keepdims=True)
            sources = jnp.maximum(jnp.arange(self.longest)[None] - padding + 1, 0)
            states = jax.vmap(lambda rows, source: rows[source])(states, sources)
        states = states[:, self.prompter.prompt.dropped :]
        if self.pipeline.joined == "interleaved":
            states = states.swapaxes(2, 3)
        return [states if self.pipeline.joined == "stacked" else states.reshape(*states.shape[:2], -1)]


def describe_language_model(found: ModelFiles, settings: TextSettings) -> LanguageModel:
    """Reads the config and the tokenizer, but no weights."""
    pipeline, (files,) = found.pipeline, found.components
    whole = files.architecture()
    assert isinstance(whole, DecoderArchitecture)
    depths = _depths(pipeline, files, whole, settings.text_layer)
    final_norm = max(depths) == whole.layers and not pipeline.skips_final_norm
    used = dataclasses.replace(whole, layers=max(*depths, 1), final_norm=final_norm)
    model = LanguageModel(pipeline, files, used, _prompter(pipeline, files, whole, settings), depths)
    if whole.window is not None and whole.window < model.longest:
        raise RequestError(
            f"{files.folder.label}: its sliding_window of {whole.window} tokens is shorter than a prompt's "
            f"{model.longest}, which is not supported. Lower --text_length."
        )
    try:
        model.task(settings.text_field, "float32", 2)("", [])
    except SampleError as error:
        raise RequestError(
            f"{files.tokenizer.label}: for an empty {settings.text_field}, {error}."
        ) from error
    return model


def _depths(
    pipeline: Pipeline, files: ComponentFiles, whole: DecoderArchitecture, asked: int | None
) -> tuple[int, ...]:
    layers = pipeline.layers
    if asked is not None:
        if len(layers) > 1:
            raise RequestError(f"--text_layer={asked}: {pipeline.name} takes its own {len(layers)} layers.")
        return (hidden_depth(asked, whole.layers, f"--text_layer={asked}", files.folder.label),)
    return tuple(
        hidden_depth(layer, whole.layers, f"{pipeline.name} takes hidden state {layer}", files.folder.label)
        for layer in layers
    )


def _prompter(
    pipeline: Pipeline, files: ComponentFiles, whole: DecoderArchitecture, settings: TextSettings
) -> Prompter:
    prompt, folder = pipeline.prompt, files.tokenizer
    assert prompt is not None and pipeline.length is not None
    length = settings.text_length or pipeline.length
    if length <= prompt.closing_tokens:
        raise RequestError(f"--text_length={length}: {pipeline.name}'s closing tokens alone take that many.")
    if pipeline.length_is_most and length > pipeline.length:
        raise RequestError(f"--text_length={length}: {pipeline.name} takes at most {pipeline.length} tokens.")
    tokenizer = load_decoder_tokenizer(folder, whole.tokenizer_kind(pipeline), files.tokenizer_class)
    if pipeline.padding == "attended" and tokenizer.pad_id not in range(whole.vocab_size):
        raise RequestError(f"{folder.label}: {pipeline.name} needs a pad_token that the model has.")
    if prompt.closing and tokenizer.pads_left:
        raise RequestError(f"{folder.label}: its padding_side is left, and {pipeline.name} needs right.")
    with errors_of_tokenizer(folder):
        template = chat.read_template(folder, prompt.chat) if prompt.chat else None
        prompter = Prompter(prompt, tokenizer, template, length)
        if prompter.depends_on_the_date():
            raise RequestError(f"{folder.label}: its chat template gives the date, so a rerun would differ.")
    return prompter
