"""`foredraft eval`: accuracy and speed side by side, on lm-eval's tasks."""
