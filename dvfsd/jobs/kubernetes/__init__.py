"""The pods of this node, from the Kubernetes API."""
