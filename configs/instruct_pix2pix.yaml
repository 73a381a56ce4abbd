# Pairs of an image and its edit, streamed from S3. One random crop and one flip serve both images.
#
#   jaxenc encode --config=configs/instruct_pix2pix.yaml --input='pipe:aws s3 cp s3://BUCKET/{000000..000062}.tar -'

input: "pipe:aws s3 cp s3://BUCKET/{000000..000062}.tar -"
output: codes/instruct_pix2pix
model: dalle-mini/vqgan_imagenet_f16_16384
image_fields: [original_image, edited_image]
resolution: 256
resize: none
crop: random
flip: true
rename: {edit_prompt: prompt}
keep: [prompt]
