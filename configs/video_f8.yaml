# Clips, frame by frame, through LDM's VQ-f8. The same settings serve images with a `cls`, a
# `caption_feat.npy` or a segmentation mask. For latents give --model=sd-vae-ft-ema; for frames, --model=pixels.
#
#   jaxenc encode --config=configs/video_f8.yaml
#   jaxenc export --input=codes/video_f8 --output=h5/video_f8 --format=hdf5
#   jaxenc decode --input=generated.npy --model=vq-f8 --mask_id=16384 --output=frames

input: clips
output: codes/video_f8
model: vq-f8
resolution: 256
frames: 16
frame_stride: 1
short_clips: skip
