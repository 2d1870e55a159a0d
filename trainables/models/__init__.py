"""Backbones, their pretrained weights and their optimized layers."""
