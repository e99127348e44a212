"""Face detection, five-point alignment, and the import of images as aligned crops."""
