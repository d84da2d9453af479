"""The Triton back end. Only `ns_kernel` imports it, so that Triton stays optional."""
