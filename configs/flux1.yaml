# All that a FLUX.1 trainer reads: latents in aspect buckets, T5's embedding and CLIP's pooled output.
# Each caption takes 4.2 MB. The repository is gated: accept its terms on the Hub, and set HF_TOKEN.
#
#   jaxenc encode --config=configs/flux1.yaml --input=photos
#
# Every chip holds all three models, which take 10 GB. This checks a slice before you rent it:
#
#   jaxenc tpu compile --model=black-forest-labs/FLUX.1-dev --text_model=black-forest-labs/FLUX.1-dev --resolution=1024 --accelerator_type=v5litepod-8

input: photos
output: codes/flux1
model: black-forest-labs/FLUX.1-dev
text_model: black-forest-labs/FLUX.1-dev
resolution: 1024
buckets: auto
# FLUX.1-schnell takes 256.
text_length: 512
