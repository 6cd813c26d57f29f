name: digits_ebm
smaller: null
model:
  type: RecoveryEBMConfig
  image_size: 8
  image_channels: 1
  width: 4
  width_multipliers: [1]
  blocks_per_stage: 1
  num_noise_levels: 3
  langevin_steps: 2
  langevin_step_scale: 0.0025
  langevin_noise_scale: 1.0
  sampling_steps: 2
  activation: swish
  final_activation: swish
  normalization: none
  dropout: 0.0
  attention: false
  downsampling: convolution
  shortcut: dense
  residual_scale: true
  spectral_norm: true
  power_iterations: 1
  random_flip: false
  pixel_noise: 0.08
  loss_limit: 1000000.0
  negative_loss_patience: 2000
data:
  source: digits
  held_out_share: 0.05
  skip_damaged: false
  bit_depth: null
optimizer:
  name: adam
  learning_rate: 0.0015
  beta_1: 0.5
  beta_2: 0.999
  epsilon: 1e-07
  weight_decay: 0.0
  warmup_steps: 0
  warmup_share: 0.0
  decay: constant
  decay_share: 1.0
  final_rate_share: 0.0
  drops: [0.25, 0.5, 0.75]
  clip_norm: 1.0
  ema_decay: 0.5
train:
  steps: 2
  batch_size: 4
  seed: 0
  checkpoint_every_steps: 1000
  checkpoints_kept: 3
  best_checkpoint_by: recovery_error
  best_checkpoint_mode: auto
  devices: null
  micro_batch_size: null
  precision: float32
monitor:
  every_steps: 3500
  samples: 0
  fid_samples: 0
  fid_every_steps: null
  fid_network: inception
