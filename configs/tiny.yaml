# jaxenc train --config=configs/tiny.yaml
#
# The recipe of the bundled `tiny`: about 20 minutes on one CPU core. Its photographs are not in this
# repository; jaxenc/models/tiny/CREDITS.md lists them. Any folder of photographs will do.
input: photos
output: runs/tiny

widths: [8, 16, 32, 32]  # Four levels, so the stride is 8.
res_blocks: 1
codebook_size: 1024
embed_dim: 16

resize: 256
resolution: 64
held_out: 8

steps: 5000
batch_size: 8
learning_rate: 0.0015
commitment: 0.25
seed: 0
checkpoint_every: 250
