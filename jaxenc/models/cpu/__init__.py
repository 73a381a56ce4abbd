"""Convolution and attention rearranged for XLA's CPU backend. Each family builds its tuned path from them."""
