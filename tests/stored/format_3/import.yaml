input: tokens.jsonl
encoded_field: tokens
model: tiny
resolution: 16
shard_size: 2
