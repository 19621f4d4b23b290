"""The blocks that layers are made of. Each file has their weights, how those are loaded, and their arithmetic."""
