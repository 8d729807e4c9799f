"""Jobs as Kubernetes pods."""
