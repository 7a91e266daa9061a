machine:
  install:
    extraKernelArgs:
      $patch: delete
  sysctls:
    vm.swappiness: 0
cluster:
  apiServer:
    auditPolicy: {}
