"""The KV cache: what each layer stores, and which sequence owns which page."""
