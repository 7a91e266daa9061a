# helm template cluster-autoscaler cluster-autoscaler --namespace kube-system \
#   --repo https://kubernetes.github.io/autoscaler \
#   --values autoscaler-values.yaml > manifests/autoscaler.yaml

awsRegion: eu-west-1
autoDiscovery:
  clusterName: prod
rbac:
  serviceAccount:
    # The role trusts only this name.
    name: cluster-autoscaler
extraEnv:
  AWS_ROLE_ARN: AUTOSCALER_ROLE_ARN # from `postern clusters show`
  AWS_WEB_IDENTITY_TOKEN_FILE: /var/run/secrets/aws/token
extraVolumes:
  - name: aws-token
    projected:
      sources:
        - serviceAccountToken: {audience: sts.amazonaws.com, path: token}
extraVolumeMounts:
  - {name: aws-token, mountPath: /var/run/secrets/aws, readOnly: true}
