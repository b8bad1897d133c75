"""What all families share: tensors, calls, epilogues and intrinsics."""
