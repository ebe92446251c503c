# kubectl apply -k deploy/kubernetes
# Point the image at your own registry first. docs/deploy.md has the rest.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - drafter.yaml
  - verifier.yaml
images:
  - name: draftwire
    newName: draftwire
    newTag: 0.1.0
