apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kernelserve
resources:
  - kubernetes/replicas.yaml
  - kubernetes/balancer.yaml
configMapGenerator:
  - name: kernelserve-balancer
    files: [haproxy.cfg]
images:
  # Where you pushed the image that the Dockerfile builds.
  - name: kernelserve
    newName: registry.example.com/kernelserve
    newTag: 0.2.0
