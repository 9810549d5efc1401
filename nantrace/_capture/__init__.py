"""Hooks and the op recorder: tensors in, a record out."""
