# LeNet-5 on MNIST, trained under noise of σ = 0.5.
model:
  class_path: GaussianNoiseModule
  init_args:
    network: {class_path: Network, init_args: {name: lenet5}}
    sigma: 0.5
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.004, weight_decay: 0.01, fused: true}}
data:
  class_path: MNISTDataModule
  init_args: {root: data, batch_size: 128}
trainer:
  max_epochs: 10
  check_val_every_n_epoch: 2
  default_root_dir: runs/mnist-lenet5-0.5
evaluation:
  images: 200
