"""What is kept: join windows and checkpoints."""
