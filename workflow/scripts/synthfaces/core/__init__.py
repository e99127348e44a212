"""Face sets, images, weights, settings, seeds and the runtime."""
