"""Decides which tokens each step computes, and which pages hold them. It knows only integers."""
