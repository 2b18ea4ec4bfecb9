"""Checks Sessile on a GPU and races it against PyTorch. See docs/gpu.md."""
