"""Reverb's writers and readers, as layers on the core. Users import them from Reverb's paths."""
