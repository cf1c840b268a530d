# The paper's ResNet-18 on CIFAR-10 at σ = 1.0, on Cohen et al.'s schedule.
model:
  class_path: GaussianNoiseModule
  init_args:
    network:
      class_path: Network
      init_args: {name: torchvision/resnet18, classes: 10, mean: [0.4914, 0.4822, 0.4465], std: [0.247, 0.243, 0.261]}
    sigma: 1.0
    optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.1, momentum: 0.9, weight_decay: 1.0e-4}}
    lr_scheduler: {class_path: torch.optim.lr_scheduler.StepLR, init_args: {step_size: 30, gamma: 0.1}}
data:
  class_path: CIFAR10DataModule
  init_args: {root: data, batch_size: 256}
trainer:
  max_epochs: 90
  default_root_dir: runs/paper-cifar10-resnet18-1.0
evaluation:
  images: 200
  attacks:
    caa_plus: {class_path: CAAPlus}
    caa: {class_path: CAA}
    ddn: {class_path: DDN}
    pgd: {class_path: PGD}
    carlini_wagner: {class_path: CarliniWagner}
    deepfool: {class_path: DeepFool}
    autoattack: {class_path: AutoAttack}
