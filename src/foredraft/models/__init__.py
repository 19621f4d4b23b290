"""Model families, the spec that describes a model's layers, and the one forward pass that runs any spec."""
