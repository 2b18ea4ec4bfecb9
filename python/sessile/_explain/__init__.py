"""Shows what the compiler made of a model, and where a run spends its time and memory."""
