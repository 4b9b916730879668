"""Quantization-aware training of a program. `docs/finetuning.md` explains the method."""
