# The field's LeNet on MNIST, trained for consistency, and certified as in published tables.
model:
  class_path: ConsistencyModule
  init_args:
    network: {class_path: Network, init_args: {name: lenet}}
    sigma: 0.5
    copies: 2
    weight: 5
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.002, weight_decay: 0.05, fused: true}}
data:
  class_path: MNISTDataModule
  init_args: {root: data, batch_size: 128}
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
  default_root_dir: runs/mnist-consistency-0.5
evaluation:
  images: 200
  certifier: {class_path: Smoothing, init_args: {samples: 100000, alpha: 0.001, bound: cohen}}
