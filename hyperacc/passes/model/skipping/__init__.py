"""What `padding` and `shared_prefix` share: running a model's row-wise layers on fewer rows.

A *slot* is one position of one sequence. Between layers, tensors keep their padded shape, so the model's own
code, its hooks and its outputs see stock's shapes. Only inside a row-wise layer are they compact.
"""
