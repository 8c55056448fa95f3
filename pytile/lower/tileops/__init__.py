"""The second stage: choose each tile operation's instruction, or write it as parallel loops."""
