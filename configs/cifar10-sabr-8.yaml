# SABR on CIFAR-10 at L∞ 8/255, with CTBench's λ on MTL-IBP's schedule. It needs a GPU.
model:
  class_path: SABRModule
  init_args:
    network:
      class_path: Network
      init_args: {name: cnn7, mean: [0.4914, 0.4822, 0.4465], std: [0.2023, 0.1994, 0.2010]}
    epsilon: 8/255
    ratio: 0.9
    shi_init: true
    shi_penalty: 0.5
    ramp_start: 1/260
    ramp_end: 81/260
    optimizer: {class_path: torch.optim.Adam, init_args: {lr: 5.0e-4}}
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.MultiStepLR
      init_args: {milestones: [180, 220], gamma: 0.2}
data:
  class_path: CIFAR10DataModule
  init_args: {root: data, batch_size: 128}
trainer:
  max_epochs: 260
  gradient_clip_val: 10
  default_root_dir: runs/cifar10-sabr-8
evaluation:
  images: 200
  radii: [8/255]
