"""Times each feature through each interface, against the same work without the feature."""
