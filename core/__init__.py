"""What every layer shares: threats, the model contract, registries, seeds and errors."""
