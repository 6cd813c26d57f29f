name: cubes_gqn
smaller: null
model:
  type: GQNConfig
  image_size: 4
  decoder_steps: 1
  state_width: 1
  latent_width: 1
  canvas_width: 1
  scene_width: 2
  encoder: tower
  share_generator: true
  share_inference: true
  min_views: 1
  max_views: 5
  evaluation_views: 3
  initial_sigma: 0.42
  final_sigma: 0.4
  sigma_steps: 4
  sigma_share: 0.5
  posterior_state: updated
  kl_reading: log_var
  pool_window: full
data:
  source: cubes:scenes=8,held_out=0,views=2
  held_out_share: 0.05
  skip_damaged: false
  bit_depth: null
optimizer:
  name: adam
  learning_rate: 0.01
  beta_1: 0.9
  beta_2: 0.99
  epsilon: 1e-08
  weight_decay: 0.0
  warmup_steps: 0
  warmup_share: 0.0
  decay: constant
  decay_share: 1.0
  final_rate_share: 0.0
  drops: [0.25, 0.5, 0.75]
  clip_norm: 50.0
  ema_decay: null
train:
  steps: 2
  batch_size: 4
  seed: 0
  checkpoint_every_steps: 1000
  checkpoints_kept: 3
  best_checkpoint_by: val_prior_mse
  best_checkpoint_mode: auto
  devices: null
  micro_batch_size: null
  precision: float32
monitor:
  every_steps: 1000
  samples: 0
  fid_samples: 0
  fid_every_steps: null
  fid_network: inception
