# A short training of ResNet-18 on 32 px images in class folders, such as a copy of CIFAR-10.
model:
  class_path: GaussianNoiseModule
  init_args:
    network:
      class_path: Network
      init_args: {name: torchvision/resnet18, classes: 10, mean: [0.4914, 0.4822, 0.4465], std: [0.247, 0.243, 0.261]}
    sigma: 0.25
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.001, fused: true}}
data:
  class_path: ImageFolderDataModule
  init_args: {root: data/images, batch_size: 128, augmentation: none}
trainer:
  max_epochs: 3
  default_root_dir: runs/folder-resnet18-0.25
evaluation:
  images: 20
