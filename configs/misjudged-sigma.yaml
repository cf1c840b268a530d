# Attacks that believe σ to be 0.5 to 2 times its true value of 0.5. For `certgap test` with a checkpoint at that σ.
data:
  class_path: MNISTDataModule
  init_args: {root: data}
evaluation:
  images: 40
  attacks:
    caa_plus_0.5x: {class_path: CAAPlus, init_args: {sigma: 0.25}}
    caa_plus_0.75x: {class_path: CAAPlus, init_args: {sigma: 0.375}}
    caa_plus_1x: {class_path: CAAPlus, init_args: {sigma: 0.5}}
    caa_plus_1.5x: {class_path: CAAPlus, init_args: {sigma: 0.75}}
    caa_plus_2x: {class_path: CAAPlus, init_args: {sigma: 1.0}}
    caa_0.5x: {class_path: CAA, init_args: {sigma: 0.25, min_step: 0.039, max_step: 1.0}}
    caa_0.75x: {class_path: CAA, init_args: {sigma: 0.375, min_step: 0.039, max_step: 1.0}}
    caa_1x: {class_path: CAA, init_args: {sigma: 0.5, min_step: 0.039, max_step: 1.0}}
    caa_1.5x: {class_path: CAA, init_args: {sigma: 0.75, min_step: 0.039, max_step: 1.0}}
    caa_2x: {class_path: CAA, init_args: {sigma: 1.0, min_step: 0.039, max_step: 1.0}}
    pgd_0.5x: {class_path: PGD, init_args: {sigma: 0.25}}
    pgd_0.75x: {class_path: PGD, init_args: {sigma: 0.375}}
    pgd_1x: {class_path: PGD, init_args: {sigma: 0.5}}
    pgd_1.5x: {class_path: PGD, init_args: {sigma: 0.75}}
    pgd_2x: {class_path: PGD, init_args: {sigma: 1.0}}
    ddn_0.5x: {class_path: DDN, init_args: {sigma: 0.25}}
    ddn_0.75x: {class_path: DDN, init_args: {sigma: 0.375}}
    ddn_1x: {class_path: DDN, init_args: {sigma: 0.5}}
    ddn_1.5x: {class_path: DDN, init_args: {sigma: 0.75}}
    ddn_2x: {class_path: DDN, init_args: {sigma: 1.0}}
