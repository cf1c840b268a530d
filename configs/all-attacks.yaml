# Every attack at its defaults. Give it after another config, whose attacks it replaces.
evaluation:
  attacks:
    caa_plus: {class_path: CAAPlus}
    caa: {class_path: CAA}
    ddn: {class_path: DDN}
    pgd: {class_path: PGD}
    carlini_wagner: {class_path: CarliniWagner}
    deepfool: {class_path: DeepFool}
    autoattack: {class_path: AutoAttack}
