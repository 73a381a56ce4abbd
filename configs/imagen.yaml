# Tars with stored text embeddings, cached on local disk. `image.jpg` may be raw, base64 or a bytes literal.
#
#   jaxenc encode --config=configs/imagen.yaml --input='gs://BUCKET/{00000..00099}.tar'
#
# For tars without embeddings, compute them from the captions, under the same name:
#
#   jaxenc encode --config=configs/imagen.yaml --text_model=google/t5-v1_1-xxl --text_length=256 --raw_arrays= --keep=caption,url,metadata --rename=caption_embedding:text_embedding

input: gs://BUCKET/{00000..00099}.tar
output: codes/imagen
model: dalle-mini/vqgan_imagenet_f16_16384
resolution: 256
cache_dir: cache/imagen
cache_size: 100
raw_arrays: ["text_embedding:float32:embedding_dims"]
json_keys: [width, height, similarity]
keep: [caption, url, metadata, text_embedding]
