# What a service gives away by releasing a radius or votes beside its class. Give it after a config with L2 certificates.
evaluation:
  images: 40
  attacks:
    label: {class_path: QueryAttack, init_args: {access: label, queries: 1000}}
    radius: {class_path: QueryAttack, init_args: {access: radius, queries: 1000}}
    votes: {class_path: QueryAttack, init_args: {access: votes, queries: 1000}}
    full: {class_path: CAAPlus}
