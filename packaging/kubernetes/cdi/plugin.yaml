version: v1
flags:
  plugin:
    deviceListStrategy: cdi-cri
