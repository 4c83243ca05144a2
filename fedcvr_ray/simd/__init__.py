"""A small language for portable vector code, traced into numba functions."""
