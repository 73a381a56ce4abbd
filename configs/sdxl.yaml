# All that an SDXL trainer reads: latents in aspect buckets, their geometry, and the text embeddings.
#
#   jaxenc encode --config=configs/sdxl.yaml --input=photos

input: photos
output: codes/sdxl
model: stabilityai/stable-diffusion-xl-base-1.0
text_model: stabilityai/stable-diffusion-xl-base-1.0
resolution: 1024
buckets: auto
