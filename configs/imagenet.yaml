# ImageNet as DiT and REPA train on it: SD VAE moments of ADM's centre crop and its mirror, with the label.
# The input is the training archive as downloaded. Each of its 1,000 inner tars is one class and one shard.
#
#   jaxenc encode --config=configs/imagenet.yaml
#
# For `export --format=repa`, add --pixel_fields=image.
#
# The validation archive is flat, so its labels come from a table:
#
#   jaxenc encode --config=configs/imagenet.yaml --input=ILSVRC2012_img_val.tar --output=latents/imagenet_val --join=LOC_val_solution.csv --classes=LOC_synset_mapping.txt --shard_size=2000

input: ILSVRC2012_img_train.tar
output: latents/imagenet
model: sd-vae-ft-ema  # DiT's default. REPA uses sd-vae-ft-mse, which has the same encoder.
resolution: 256
crop: adm
views: mirror
