name: digits_axial
smaller: null
model:
  type: AxialTransformerConfig
  image_size: [2, 3]
  image_channels: 3
  num_values: 256
  width: 4
  num_heads: 2
  hidden_factor: 2
  channel_mode: encoder
  encoder_blocks: 0
  outer_blocks: 0
  inner_blocks: 1
  given_channels: 0
  dropout: 0.1
  embedding_init_scale: 1.0
  residual_init_scale: 1e-10
  logits_init_scale: 1e-10
  picture_temperatures: [1.0, 0.9]
data:
  source: digits
  held_out_share: 0.05
  skip_damaged: false
optimizer:
  name: adam
  learning_rate: 0.005
  beta_1: 0.9
  beta_2: 0.99
  epsilon: 1e-08
  warmup_steps: 0
  decay: constant
  clip_norm: 1.0
  ema_decay: 0.5
train:
  steps: 2
  batch_size: 4
  seed: 0
  checkpoint_every_steps: 500
  checkpoints_kept: 3
  best_checkpoint_by: loss
  devices: null
  micro_batch_size: null
  precision: float32
monitor:
  every_steps: 500
  samples: 0
  fid_samples: 0
  fid_every_steps: null
  fid_network: inception
