# All that a FLUX.2 klein 4B trainer reads: latents in aspect buckets, and three of Qwen3-4B's layers side by side.
# The denoiser attends to padding, so each caption takes 7.9 MB.
#
#   jaxenc encode --config=configs/flux2_klein.yaml --input=photos
#
# The 9B model has a wider encoder, and a caption takes 12.6 MB:
#
#   jaxenc encode --config=configs/flux2_klein.yaml --input=photos --text_model=black-forest-labs/FLUX.2-klein-9B

input: photos
output: codes/flux2_klein
model: flux2-vae
text_model: black-forest-labs/FLUX.2-klein-4B
resolution: 1024
buckets: auto
