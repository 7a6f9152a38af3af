"""Training: settings, crop sampling, augmentation, the step and the loop."""
