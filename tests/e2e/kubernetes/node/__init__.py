"""A Kubernetes cluster of one node, with a real kubelet, and what the pod in `test_pod.py` is made of."""
