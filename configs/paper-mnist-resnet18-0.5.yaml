# The paper's ResNet-18 on MNIST at σ = 0.5, on Cohen et al.'s schedule.
model:
  class_path: GaussianNoiseModule
  init_args:
    network:
      class_path: Network
      init_args: {name: torchvision/resnet18, classes: 10, channels: 1, mean: [0.1307], std: [0.3081]}
    sigma: 0.5
    optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.01, momentum: 0.9, weight_decay: 1.0e-4}}
    lr_scheduler: {class_path: torch.optim.lr_scheduler.StepLR, init_args: {step_size: 30, gamma: 0.1}}
data:
  class_path: MNISTDataModule
  init_args: {root: data, batch_size: 256}
trainer:
  max_epochs: 90
  default_root_dir: runs/paper-mnist-resnet18-0.5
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
