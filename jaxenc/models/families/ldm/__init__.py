"""The 2-D autoencoder of VQGAN, LDM, Stable Diffusion, FLUX, aMUSEd and LlamaGen."""
