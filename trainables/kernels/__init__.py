"""Triton kernels that replace several PyTorch operations each. Import one only inside `validation.is_kernel_valid`."""
