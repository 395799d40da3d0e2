"""These rules fuse layer, RMS and group normalizations, and the residual Add before one."""
