"""Races Sessile against the other engines that are installed."""
