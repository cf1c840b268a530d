# The paper's IBP experiment: two convolutions and two linear layers on MNIST, verified at L2 0.3.
model:
  class_path: IBPModule
  init_args:
    network: {class_path: Network, init_args: {name: ibp_small}}
    epsilon: 0.3
    norm: 2
    kappa: 0
    ramp_start: 0.01
    ramp_end: 0.5
    overshoot: 1.05
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.002, weight_decay: 0.0, fused: true}}
data:
  class_path: MNISTDataModule
  init_args: {root: data, batch_size: 100}
trainer:
  max_epochs: 48
  check_val_every_n_epoch: 4
  default_root_dir: runs/mnist-ibp-l2
evaluation:
  images: 200
