"""The parts of `foredraft chat`: the conversation, its commands, the keyboard and the screen."""
