# Validated against the Kubernetes schemas, but never run on a cluster. See docs/serving.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [joiner.yaml, learner.yaml, scorer.yaml] # and cluster.yaml, for parameter servers
configMapGenerator:
  - name: bidloop
    files: [bidloop.toml]
images:
  - name: bidloop
    newName: registry.example.com/bidloop # built from the Dockerfile
    newTag: 0.1.0
