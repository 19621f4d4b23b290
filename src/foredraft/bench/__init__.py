"""`foredraft bench`: times methods and OpenAI-compatible servers on the same prompts."""
