# All that a Z-Image trainer reads: latents in aspect buckets, and Qwen3-4B's layer before last.
# A caption takes 5 kB a token.
#
#   jaxenc encode --config=configs/z_image.yaml --input=photos
#   jaxenc encode --config=configs/z_image.yaml --input=photos --text_weights=qwen_3_4b.safetensors

input: photos
output: codes/z_image
model: Tongyi-MAI/Z-Image-Turbo
text_model: Tongyi-MAI/Z-Image-Turbo
resolution: 1024
buckets: auto
