"""Between text and token ids: the tokenizer, chat templates, incremental decoding and stop strings."""
