"""The autoencoder rearranged for XLA's CPU backend. `network` is the way in."""
