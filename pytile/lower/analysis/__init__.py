"""What passes ask about a kernel. Nothing here changes the IR."""
