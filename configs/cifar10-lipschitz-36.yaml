# Prach and Lampert's AOL-Small on CIFAR-10 at L2 36/255, without their colour augmentation. It needs a GPU.
# Their offset of √2 and temperature of 1/4 are a radius of 1 and 0.177 here. Their loss is a quarter of ours.
model:
  class_path: LipschitzModule
  init_args:
    network:
      class_path: Network
      init_args: {name: aol}
    epsilon: 36/255
    overshoot: 255/36
    temperature: 0.177
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 2.5e-4, momentum: 0.9, nesterov: true, weight_decay: 4.0e-3}
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.MultiStepLR
      init_args: {milestones: [900, 990, 999], gamma: 0.1}
data:
  class_path: CIFAR10DataModule
  init_args: {root: data, batch_size: 250}
trainer:
  max_epochs: 1000
  check_val_every_n_epoch: 10
  default_root_dir: runs/cifar10-lipschitz-36
evaluation:
  images: 200
