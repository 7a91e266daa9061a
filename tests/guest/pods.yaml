# CoreDNS and a web server, each behind a service. The lab has no scheduler.
apiVersion: v1
kind: Pod
metadata: {name: dns, labels: {app: dns}}
spec:
  nodeName: guest
  dnsPolicy: Default
  containers: [{name: dns, image: "registry.example.org/public/coredns"}]
---
apiVersion: v1
kind: Service
metadata: {name: dns}
spec:
  clusterIP: 10.96.0.10
  selector: {app: dns}
  ports: [{port: 53, protocol: UDP}]
---
apiVersion: v1
kind: Pod
metadata: {name: web, labels: {app: web}}
spec:
  nodeName: guest
  terminationGracePeriodSeconds: 0
  containers:
    - name: web
      image: registry.example.org/public/busybox
      args: [sh, -c, "echo from a pod >/index.html; exec busybox httpd -f -h /"]
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  # The pod then sees the client's own address, and answers that.
  externalTrafficPolicy: Local
  selector: {app: web}
  ports: [{port: 80, nodePort: 30080}]
