# IBP on MNIST for L∞ 0.3, on a network and a schedule that suit a CPU.
# Pixels below 0.45 count as 0, and above 0.55 as 1: a threshold that larger networks learn.
# It hides gradients from attacks, so the test takes branch and bound.
model:
  class_path: IBPModule
  init_args:
    network:
      class_path: Network
      init_args: {name: cnn4_clipped, mean: [0.45], std: [0.1]}
    epsilon: 0.3
    norm: .inf
    overshoot: 1.08
    kappa: 0.3
    shi_init: true
    shi_penalty: 0.5
    ramp_start: 0
    ramp_end: 0.15
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.004, weight_decay: 0.0, fused: true}}
data:
  class_path: MNISTDataModule
  init_args: {root: data, batch_size: 128, validation_size: 2000}
trainer:
  max_epochs: 18
  check_val_every_n_epoch: 3
  default_root_dir: runs/mnist-ibp-0.3
evaluation:
  images: 2000
  radii: [0.3]
  certifier: {class_path: BranchAndBound}
