"""Users' files: prompts in any common layout, and the atomic writes and locks that resumable runs need."""
