self-hosted-runner:
  labels: [blackwell]
