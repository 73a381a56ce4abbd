"""The causal video autoencoder of Wan 2.1, Wan 2.2 and Qwen-Image."""
