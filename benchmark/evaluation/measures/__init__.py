"""What the engine measures: attacks, transfer, detection, and whatever gives one value for each image."""
