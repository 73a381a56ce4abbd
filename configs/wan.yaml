# Captioned videos for fine-tuning Wan 2.1 at 480p: `NAME.mp4` beside `NAME.txt`. A record holds the moments of
# 81 frames at 16 a second (17 MB), and the caption's UMT5 embedding. A video must be over 5 seconds long.
#
#   jaxenc encode --config=configs/wan.yaml
#   jaxenc encode --config=configs/wan.yaml --clips=all
#   jaxenc encode --config=configs/wan.yaml --input=scenes.csv --clip_times=start,end
#   jaxenc decode --input=codes/wan --output=movies --clip_format=mp4

input: videos
output: codes/wan
model: wan2.1-vae
text_model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
buckets: [480x832, 832x480, 624x624]
frames: 81
fps: 16
clips: first
shard_size: 50
