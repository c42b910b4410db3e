"""What a run will need, worked out from its real code on tensors that have shapes and no values."""
