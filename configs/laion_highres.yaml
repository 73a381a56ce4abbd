# A LAION table of URLs: filter, download, encode at 512 px, and tokenize the caption for ByT5.
#
#   jaxenc encode --config=configs/laion_highres.yaml
#   jaxenc export --input=codes/laion_highres --output=parquet/laion_highres --format=parquet

input: laion-high-resolution/*.parquet
output: codes/laion_highres
model: dalle-mini/vqgan_imagenet_f16_16384
# A null fails a comparison, so the last two also drop the rows without scores.
where: URL != null and TEXT != null and hash != null and pwatermark < 0.6 and punsafe < 1.0
image_fields: [URL]
download_cache: cache/laion_highres
resolution: 512
resize_filter: lanczos
keep: [caption, hash]
byt5_length: 1024
