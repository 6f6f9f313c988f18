"""The manifest that runs model files on Kubernetes, through KubeRay. This needs no Ray."""
