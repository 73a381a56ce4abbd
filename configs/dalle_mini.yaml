# DALL·E mini's training data: captioned WebDataset shards to f16 codes, then parquet.
#
#   jaxenc encode --config=configs/dalle_mini.yaml
#   jaxenc export --input=codes/dalle_mini --output=parquet/dalle_mini --format=parquet

input: shard-{0000..0008}.tar
output: codes/dalle_mini
model: dalle-mini/vqgan_imagenet_f16_16384
resolution: 256
keep: [caption]
