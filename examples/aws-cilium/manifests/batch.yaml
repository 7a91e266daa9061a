apiVersion: v1
kind: Namespace
metadata:
  name: batch
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: batch, namespace: batch}
spec:
  hard: {pods: "200"}
