"""The wire formats. Each turns its request into a `ChatBody` or `CompletionBody`, and has a `Writer` for the reply."""
