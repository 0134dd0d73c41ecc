"""Take into a fused layer what surrounds it: its router, its shared expert, its residual."""
