"""What each method adds to the training loop: its model in training, its loss and its checkpoint's config."""
