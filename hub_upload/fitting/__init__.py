"""Fits latent attention and sigmoid routers to a model of another architecture, a layer at a time."""
