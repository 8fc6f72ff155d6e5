"""Mixtures of experts: grouped GEMMs, the routing steps around them, and the layer that they make."""
