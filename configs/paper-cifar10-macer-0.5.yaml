# The paper's MACER ResNet-110 on CIFAR-10 at σ = 0.5, on Zhai et al.'s schedule.
model:
  class_path: MACERModule
  init_args:
    network:
      class_path: Network
      init_args: {name: cifar_resnet110}
    sigma: 0.5
    weight: 4
    start: 0
    optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.01, momentum: 0.9, weight_decay: 5.0e-4}}
    lr_scheduler: {class_path: torch.optim.lr_scheduler.MultiStepLR, init_args: {milestones: [200, 400], gamma: 0.1}}
data:
  class_path: CIFAR10DataModule
  init_args: {root: data, batch_size: 64}
trainer:
  max_epochs: 440
  default_root_dir: runs/paper-cifar10-macer-0.5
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
