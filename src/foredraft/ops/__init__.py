"""The few fused operations that a model is made of, and the back ends that run them."""
