# The paper's ResNet-18 on ImageNet at σ = 1.0, on Cohen et al.'s schedule. The batch size is for each process.
model:
  class_path: GaussianNoiseModule
  init_args:
    network:
      class_path: Network
      init_args: {name: resnet18_fine_stem, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
    sigma: 1.0
    optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.1, momentum: 0.9, weight_decay: 1.0e-4}}
    lr_scheduler: {class_path: torch.optim.lr_scheduler.StepLR, init_args: {step_size: 30, gamma: 0.1}}
data:
  class_path: ImageNetDataModule
  init_args: {root: data/imagenet, batch_size: 256, num_workers: 8}
trainer:
  max_epochs: 90
  default_root_dir: runs/paper-imagenet-resnet18-1.0
evaluation:
  images: 200
  attacks:
    caa_plus: {class_path: CAAPlus}
    caa: {class_path: CAA, init_args: {min_step: 0.039, max_step: 1.0}}
    ddn: {class_path: DDN}
    pgd: {class_path: PGD, init_args: {step_size: 0.784}}
    carlini_wagner: {class_path: CarliniWagner}
    deepfool: {class_path: DeepFool}
    autoattack: {class_path: AutoAttack}
