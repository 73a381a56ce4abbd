"""A small trainer of VQ tokenizers: `trainer` runs the loop, and `fitting` takes one step."""
