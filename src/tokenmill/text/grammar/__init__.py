"""Constrained output: schemas and grammars become token masks, through llguidance."""
