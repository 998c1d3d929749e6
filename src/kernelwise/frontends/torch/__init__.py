"""The `torch.compile` backend: a table from ATen's ops to the builder's."""
