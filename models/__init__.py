"""Reference models in plain PyTorch, written as their papers describe them, and their shared blocks."""
