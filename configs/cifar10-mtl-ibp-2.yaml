# De Palma et al.'s MTL-IBP on CIFAR-10 at L∞ 2/255. It needs a GPU.
model:
  class_path: MTLIBPModule
  init_args:
    network:
      class_path: Network
      init_args: {name: cnn7, mean: [0.4914, 0.4822, 0.4465], std: [0.2023, 0.1994, 0.2010]}
    epsilon: 2/255
    alpha: 0.004
    steps: 8
    step_size: 0.25
    attack_overshoot: 2.1
    l1: 3.0e-6
    shi_init: true
    shi_penalty: 0.5
    ramp_start: 1/160
    ramp_end: 81/160
    optimizer: {class_path: torch.optim.Adam, init_args: {lr: 5.0e-4}}
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.MultiStepLR
      init_args: {milestones: [120, 140], gamma: 0.2}
data:
  class_path: CIFAR10DataModule
  init_args: {root: data, batch_size: 128}
trainer:
  max_epochs: 160
  gradient_clip_val: 10
  default_root_dir: runs/cifar10-mtl-ibp-2
evaluation:
  images: 200
  radii: [2/255]
