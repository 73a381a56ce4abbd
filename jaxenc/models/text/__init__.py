"""Captions to embeddings.

An encoder is one file, like `t5` or `clip`, that meets `protocol`, and a row in `table`. A diffusers pipeline
is a row in `pipelines`. `files` finds a model, `model` applies the user's settings, and `weights` fills it.
For the `decoder`, `language` and `prompts` do what `model` and `items` do for the others.
"""
