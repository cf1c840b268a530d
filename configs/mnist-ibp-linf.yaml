# The small IBP network on MNIST, verified at L∞ 0.1, and attacked in L∞.
# For the usual table, test it with `--evaluation.radii '[0.1]' --evaluation.images null`.
model:
  class_path: IBPModule
  init_args:
    network: {class_path: Network, init_args: {name: ibp_small}}
    epsilon: 0.1
    norm: .inf
    kappa: 0
    ramp_start: 0.01
    ramp_end: 0.5
    overshoot: 1.3
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.003, weight_decay: 0.0, fused: true}}
data:
  class_path: MNISTDataModule
  init_args: {root: data, batch_size: 100}
trainer:
  max_epochs: 24
  check_val_every_n_epoch: 4
  default_root_dir: runs/mnist-ibp-linf
evaluation:
  images: 200
