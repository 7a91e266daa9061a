# helm template aws-ebs-csi-driver aws-ebs-csi-driver --namespace kube-system --no-hooks \
#   --repo https://kubernetes-sigs.github.io/aws-ebs-csi-driver \
#   --values ebs-values.yaml > manifests/ebs-driver.yaml

controller:
  region: eu-west-1
  # The role may touch only the volumes that have both these tags: the cluster's name, and that of the hub's infra role.
  k8sTagClusterId: prod
  extraVolumeTags: {"postern:role": postern-infra}
  env:
    - name: AWS_ROLE_ARN
      value: EBS_DRIVER_ROLE_ARN # from `postern clusters show`
    - name: AWS_WEB_IDENTITY_TOKEN_FILE
      value: /var/run/secrets/aws/token
  volumes:
    - name: aws-token
      projected:
        sources:
          - serviceAccountToken: {audience: sts.amazonaws.com, path: token}
  volumeMounts:
    - {name: aws-token, mountPath: /var/run/secrets/aws, readOnly: true}
node:
  # Pods cannot reach the metadata service. Postern gives each Node the labels and the provider id that stand in for it.
  metadataSources: kubernetes
