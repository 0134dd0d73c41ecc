"""LoRA on linear layers: finding it, planning it and replacing it."""
