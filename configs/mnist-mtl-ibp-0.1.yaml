# MTL-IBP on MNIST for L∞ 0.1, on a network and a schedule that suit a CPU.
model:
  class_path: MTLIBPModule
  init_args:
    network:
      class_path: Network
      init_args: {name: cnn4, mean: [0.1307], std: [0.3081]}
    epsilon: 0.1
    overshoot: 1.5
    alpha: 0.015
    shi_init: true
    shi_penalty: 0.5
    ramp_start: 0
    ramp_end: 0.1
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.004, weight_decay: 0.0, fused: true}}
data:
  class_path: MNISTDataModule
  init_args: {root: data, batch_size: 128, validation_size: 2000, shift: 1}
trainer:
  max_epochs: 11
  check_val_every_n_epoch: 11
  default_root_dir: runs/mnist-mtl-ibp-0.1
evaluation:
  images: null
  radii: [0.1]
