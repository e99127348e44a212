"""Network architectures. Their training code is in `methods`."""
