"""Modules whose GEMMs run through gemmery, with the parameters and `state_dict` of those they replace."""

from gemmery.integration.modules import GatedMLP, Linear

__all__ = ["GatedMLP", "Linear"]
