# A small denoiser in front of a frozen LeNet that never saw noise, whose file you give as --model.network.weights.
# It is certified as in published tables.
model:
  class_path: DenoiserModule
  init_args:
    network: {class_path: Network, init_args: {name: lenet}}
    sigma: 0.5
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.005, weight_decay: 0.05, fused: true}}
data:
  class_path: MNISTDataModule
  init_args: {root: data, batch_size: 128}
trainer:
  max_epochs: 10
  check_val_every_n_epoch: 5
  default_root_dir: runs/mnist-denoiser-0.5
evaluation:
  images: 200
  certifier: {class_path: Smoothing, init_args: {samples: 100000, alpha: 0.001, bound: cohen}}
