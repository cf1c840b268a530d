# A dense 1-Lipschitz network on MNIST, for L2 1.58.
model:
  class_path: LipschitzModule
  init_args:
    network:
      class_path: Network
      init_args: {name: orthogonal_mlp, mean: [0.1307]}
    epsilon: 1.58
    temperature: 0.1
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.006, weight_decay: 0.0, fused: true}}
data:
  class_path: MNISTDataModule
  init_args: {root: data, batch_size: 512, validation_size: 2000}
trainer:
  max_epochs: 24
  check_val_every_n_epoch: 6
  default_root_dir: runs/mnist-lipschitz-1.58
evaluation:
  images: 2000
