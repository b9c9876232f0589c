apiVersion: apps/v1
kind: Deployment
metadata:
  name: kernelserve-balancer
spec:
  # Routing keeps no state, so any number will do.
  replicas: 2
  selector:
    matchLabels: { app: kernelserve-balancer }
  template:
    metadata:
      labels: { app: kernelserve-balancer }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext: { runAsNonRoot: true, runAsUser: 99 }
      containers:
        - name: haproxy
          image: haproxy:3.0
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            - { name: DOMAIN, value: kernelserve-replicas.$(NAMESPACE).svc.cluster.local }
            # A name with no pod stays down, so the StatefulSet can grow to eight as it is.
            - { name: ELASTIC, value: "1" }
            - { name: REPLICA_0, value: "kernelserve-0.$(DOMAIN):8000" }
            - { name: REPLICA_1, value: "kernelserve-1.$(DOMAIN):8000" }
            - { name: REPLICA_2, value: "kernelserve-2.$(DOMAIN):8000" }
            - { name: REPLICA_3, value: "kernelserve-3.$(DOMAIN):8000" }
            - { name: REPLICA_4, value: "kernelserve-4.$(DOMAIN):8000" }
            - { name: REPLICA_5, value: "kernelserve-5.$(DOMAIN):8000" }
            - { name: REPLICA_6, value: "kernelserve-6.$(DOMAIN):8000" }
            - { name: REPLICA_7, value: "kernelserve-7.$(DOMAIN):8000" }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "1", memory: 256Mi }
            limits: { memory: 1Gi }
          readinessProbe:
            tcpSocket: { port: http }
          livenessProbe:
            tcpSocket: { port: http }
          lifecycle:
            # Leave the Service first. Then the image's stop signal lets open requests finish.
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: configuration, mountPath: /usr/local/etc/haproxy, readOnly: true }
      volumes:
        - name: configuration
          configMap: { name: kernelserve-balancer }
---
# What callers use.
apiVersion: v1
kind: Service
metadata:
  name: kernelserve
spec:
  selector: { app: kernelserve-balancer }
  ports:
    - { name: http, port: 8000, targetPort: http }
