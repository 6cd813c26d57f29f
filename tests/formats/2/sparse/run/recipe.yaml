name: digits_safe
smaller: null
model:
  type: SparseClassifierConfig
  image_size: 4
  image_channels: 1
  sparsity: 0.5
  scope: global
  n_m: [2, 4]
  exclude: []
  sparsity_schedule: cubic
  schedule_share: 1.0
  tuning_examples: 10000
  tuning_rule: average
  sparsifier: safe
  penalty: 0.1
  penalty_schedule: null
  dual_update_steps: 1
  radius: 0.02
  calibration_examples: 1024
  zero_bias: false
  steps: 4
  network: mlp
  width: null
  hidden_sizes: [3]
  task: classification
  outputs: 10
  pixel_mean: [0.0]
  pixel_std: [1.0]
  crop_padding: 0
  random_flip: false
  rand_augment: 0.0
  mix_up: 0.0
  cut_mix: 0.0
  label_noise: 0.0
  label_noise_kind: uniform
  eval_sparsities: [0.5, 0.8, 0.9, 0.95, 0.98, 0.99]
  corruptions: null
  corruption_severity: 3
  attacks: []
  attack_steps: 10
  attack_bound: null
  attack_step_share: 0.25
data:
  source: digits
  held_out_share: 0.2
  skip_damaged: false
  bit_depth: null
optimizer:
  name: sgd
  learning_rate: 0.01
  beta_1: 0.9
  beta_2: 0.999
  epsilon: 1e-07
  weight_decay: 0.0001
  warmup_steps: 0
  warmup_share: 0.0
  decay: constant
  decay_share: 1.0
  final_rate_share: 0.0
  drops: [0.25, 0.5, 0.75]
  clip_norm: null
  ema_decay: 0.5
train:
  steps: 2
  batch_size: 4
  seed: 0
  checkpoint_every_steps: 1000
  checkpoints_kept: 3
  best_checkpoint_by: val_loss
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
