"""The list of flags in `--help`."""

import textwrap

from jaxenc.cli.flags import CONFIG_HELP, Option, options_of

GROUPED_COMMANDS = ("encode", "convert", "preview", "rewrite", "train")

OTHER = "Other"
"""The heading of a flag that isn't listed below. A test fails while there is one."""

_TOPICS = {
    "Common": "input output model resolution buckets text_model limit grid samples clip_format config",
    "Training": "steps learning_rate commitment held_out checkpoint_every widths res_blocks codebook_size "
    "embed_dim",
    "Finding the samples": "input_format input_split image_fields mask_fields path_template text_encoding "
    "name_encoding",
    "Filters, labels and joins": "where exclude labels classes join match_by match_prefix allow_unmatched",
    "Resizing and cropping": "crop resize resize_filter no_upscale flip views seed record_geometry to_srgb "
    "reduced_decode max_pixels",
    "Conditioning": "reference_fields pixel_fields alpha_mask first_frame",
    "Video": "frames fps clips clip_times frame_stride short_clips input_fps",
    "The model": "model_config pixel_range precision store_dtype",
    "Captions and their embeddings": "text_field caption_lines caption_template text_weights "
    "text_length text_layer byt5_length",
    "Fields and shards": "keep drop rename json_keys raw_arrays record_shard shard_size allow_low_disk",
    "Codes from elsewhere": "encoded_field moments_layout",
    "Changing a dataset": "reuse retry_urls",
    "Damaged input": "max_loss skip_bad_shards retries read_timeout",
    "Downloads and caches": "download_threads download_timeout download_max_bytes download_cache "
    "allow_private_urls cache_dir cache_size",
    "Speed": "batch_size loader_workers profile",
    "Several machines": "worker_index worker_count distributed coordinator_address process_count process_id "
    "mesh",
}


def describe_flags(settings: type, command: str) -> str:
    """The text of `--help`: by topic for a command with many flags, and else the required flags first."""
    options = sorted(options_of(settings), key=lambda option: not option.is_required)
    entries = {option.field.name: _describe(option) for option in options}
    entries["config"] = _entry("--config=FILE", CONFIG_HELP)
    if command not in GROUPED_COMMANDS:
        return "\n".join(entries.values())
    sections = {
        topic: [entries.pop(n) for n in names.split() if n in entries] for topic, names in _TOPICS.items()
    }
    sections[OTHER] = list(entries.values())
    return "\n\n".join("\n".join([f"{topic}:", *listed]) for topic, listed in sections.items() if listed)


def _describe(option: Option) -> str:
    field, kind = option
    if kind is bool:
        value = ""
    elif isinstance(kind, list):
        value = "=" + "|".join(kind)
    elif kind is tuple and field.metadata["commas"]:
        value = "=A,B"
    else:
        value = {int: "=N", float: "=X"}.get(kind, "=TEXT")
    default = "" if field.default in (None, (), "") or field.default is False else f" [{field.default}]"
    note = " (required)" if option.is_required else default
    return _entry(f"--{field.name}{value}", field.metadata["help"] + note)


def _entry(flag: str, text: str) -> str:
    indent = " " * 6
    return f"  {flag}\n{textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=indent)}"
