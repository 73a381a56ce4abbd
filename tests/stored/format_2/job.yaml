input: input/{0..1}.tar
model: pixels
text_model: t5
text_length: 16
buckets: 16x16,8x24,24x8
crop: random
flip: true
seed: 7
