"""CUDA C++ for a plan. `kernels/` holds the bodies, and the modules here print what binds them."""
