"""BatchNorm within one process, on the kernels of `syncbn`."""
