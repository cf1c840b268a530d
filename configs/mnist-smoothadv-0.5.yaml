# The field's LeNet on MNIST, trained by SmoothAdv with a short attack, and certified as in published tables.
model:
  class_path: SmoothAdvModule
  init_args:
    network: {class_path: Network, init_args: {name: lenet}}
    sigma: 0.5
    epsilon: 1.0
    steps: 1
    copies: 1
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.002, weight_decay: 0.05, fused: true}}
data:
  class_path: MNISTDataModule
  init_args: {root: data, batch_size: 128}
trainer:
  max_epochs: 24
  check_val_every_n_epoch: 6
  default_root_dir: runs/mnist-smoothadv-0.5
evaluation:
  images: 200
  certifier: {class_path: Smoothing, init_args: {samples: 100000, alpha: 0.001, bound: cohen}}
