"""Reference models in plain PyTorch, written as their papers describe them, and the blocks that they share."""
